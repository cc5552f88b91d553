"""What the two tool-using agents have in common."""

import json
import math
from collections.abc import Sequence
from typing import Any, NoReturn

from pydantic import PositiveInt, validate_call

from agentrl import Message, ToolCall

from ._prompted import PromptedAgent

_DROPPED = "[dropped to save space]"
_MAX_CHARACTERS, _MAX_NESTING = 2**20, 64


class ToolAgent(PromptedAgent):
    @validate_call
    def __init__(
        self,
        *,
        system_prompt: str | None = None,
        user_prompt: str | None = None,
        keep_reasoning: bool = True,
        keep_observations: PositiveInt | None = None,
    ) -> None:
        """`keep_observations` is how many of the latest turns' observations stay in the context."""
        super().__init__(
            system_prompt=system_prompt, user_prompt=user_prompt, keep_reasoning=keep_reasoning
        )
        self._keep_observations = keep_observations
        self._calls = 0
        self._turn_starts: list[int] = []  # the history's length before each reply

    def rewrite(self, history: Sequence[Message]) -> Sequence[Message] | None:
        self._turn_starts.append(len(history))
        kept = self._keep_observations
        if kept is None or len(self._turn_starts) < kept + 2:  # the opening always stays
            return None
        first, stop = self._turn_starts[-kept - 2] + 1, self._turn_starts[-kept - 1]
        blanked = (Message(old.role, _DROPPED, old.tool_call_id) for old in history[first:stop])
        return [*history[:first], *blanked, *history[stop:]]

    def _call(self, name: object, arguments: object, error: str | None = None) -> ToolCall:
        """A call that is malformed carries the reason, for the model to see."""
        self._calls += 1
        if error is None and not isinstance(name, str):
            error = 'A tool call needs a "name".'
        if error is None and not isinstance(arguments, dict):
            error = "A tool call's arguments must be a JSON object."
        return ToolCall(
            f"call{self._calls:05d}",
            name if isinstance(name, str) else "",
            arguments if isinstance(arguments, dict) else {},
            error,
        )


def parse_json(text: str) -> tuple[Any, str | None]:
    """The value, or else what is wrong with the text. It never raises."""
    if len(text) > _MAX_CHARACTERS:
        return None, f"That JSON has more than {_MAX_CHARACTERS:,} characters."
    try:
        value = json.loads(text, parse_constant=_refuse, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        return None, f"That is not valid JSON: {error}"
    level = [value]
    for _ in range(_MAX_NESTING):
        lists = (
            item.values() if isinstance(item, dict) else item for item in level if _nests(item)
        )
        if not (level := [child for children in lists for child in children]):
            return value, None
    return None, f"That JSON is nested more than {_MAX_NESTING} deep."


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text[:20])


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a finite number")
