"""From a recipe as Python gives it to plain data, with a name for each object."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from agentrl.errors import InputError
from agentrl.objects import name_for
from agentrl.seeds import derive_seed

CODE_KEYS = (
    "env.id",
    "agent.id",
    "advantage.estimator",
    "scorer.id",
    "loss.policy",
    "env.opponent.function",
    "env.opponent.agent.id",
)
ROWS_KEYS = ("tasks.train", "tasks.eval", "sft.chats")
_IN_MIX = re.compile(r"^mix\.[^.]+\.")
_OF_A_PLAYER = re.compile(r"^env\.(players\.[^.]+|eval_opponent)\.")


def outside_mix(key: str) -> str:
    """The key as the lists here have it, in which `env.opponent` stands for every fixed player."""
    return _OF_A_PLAYER.sub("env.opponent.", _IN_MIX.sub("", key))


def plain(value: Any, key: str, objects: dict[str, object]) -> Any:
    """`objects` gathers those of one recipe."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {k: plain(item, f"{key}.{k}".lstrip("."), objects) for k, item in value.items()}
    if outside_mix(key) in CODE_KEYS and callable(value):
        return name_for(value, objects)
    if outside_mix(key) in ROWS_KEYS and isinstance(value, Iterable) and not isinstance(value, str):
        items = list(value)
        if any(isinstance(item, Mapping | list) for item in items):
            return _name_for_rows(items, key)
        if not isinstance(value, list | tuple):
            raise InputError(f"{key}: give a file's name, or a list with a dict for each row.")
    if isinstance(value, list | tuple):
        return [plain(item, f"{key}[{n}]", objects) for n, item in enumerate(value)]
    if outside_mix(key) in CODE_KEYS and hasattr(value, "__dict__"):
        raise InputError(
            f"{key}: each episode gets its own. Pass the class {type(value).__name__}."
        )
    if callable(value):
        raise InputError(f"{key}: a class or a function goes in {', '.join(CODE_KEYS)}.")
    return value


def json_rows(rows: Iterable[object], key: str) -> list[dict[str, Any]]:
    """Copies, as a file would hold them."""
    copies = []
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping):
            raise InputError(f"{key}, row {number}: expected a dict, got a {type(row).__name__}.")
        try:
            copies.append(to_jsonable_python(dict(row), fallback=lambda array: array.tolist()))
        except (AttributeError, ValueError) as error:
            raise InputError(f"{key}, row {number}: a row holds JSON data. {error}") from error
    return copies


def _name_for_rows(items: list[object], key: str) -> str:
    """It holds their hash, so a run refuses to resume on other rows."""
    rows = json_rows(items, key)
    return name_for(rows, {}, f"rows_{derive_seed(json.dumps(rows), bits=48):x}")
