"""The fields of an SFT row or message, and which of them were read: none may be lost in silence."""

import ast
import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from agentrl.env.outcomes import ContractError

_SWITCHES = ("loss", "train", "training", "step_loss_mask", "loss_mask")
_WEIGHTS = ("weight", "loss_weight")
_MAY_MATTER = re.compile(
    r"loss|train|mask|weight|label|reason|think|thought|cot\b|tool|function|image|audio|video|system"
    r"|prefix|channel|chosen|rejected|template|document|context|history|input"
)
_NEVER_MATTER = ("finish_reason", "stop_reason", "parallel_tool_calls")


class Fields:
    def __init__(self, given: Mapping[str, Any], ignored: Collection[str]) -> None:
        plain = {str(name).strip().lower(): value for name, value in given.items()}
        self.left = {k: v for k, v in plain.items() if v is not None and k not in ignored}

    def take(self, *names: str) -> Any:
        """The first that is not blank, if any is. One that says the same again goes with it."""
        found = [self.left[name] for name in names if name in self.left]
        value = next((each for each in found if each != ""), "" if found else None)
        self.left = {k: v for k, v in self.left.items() if not (k in names and v == value)}
        return value

    def weight(self) -> float | None:
        """None if it states none. A `loss` of 0.53 is a measurement, and stays unread."""
        factors = []
        for name in (*_SWITCHES, *_WEIGHTS):
            value = decoded(self.left.get(name, ""))
            if name in _WEIGHTS and value != "":
                if not isinstance(value, int | float) or not 0 <= value < math.inf:
                    raise ContractError(f"{name} must be a number from 0 up", value)
            elif value not in (0, 1):
                continue
            factors.append(float(value))
            del self.left[name]
        return math.prod(factors) if factors else None

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.left.items() if value not in ("", [], {})}


def may_change_training(name: str) -> bool:
    return name not in _NEVER_MATTER and bool(_MAY_MATTER.search(name))


def decoded(value: Any) -> Any:
    """A CSV's cell, and many data sets' column, holds data as JSON, or from pandas as Python."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.lower() if len(value) < 6 else value)
    return value
