"""What the two tool-using agents have in common."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import PositiveInt, validate_call

from agentrl import Message, ToolCall

from ._prompted import PromptedAgent

_DROPPED = "[dropped to save space]"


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

    def _numbered(self, call: ToolCall) -> ToolCall:
        """An id that the model wrote stays, since its result must repeat it."""
        self._calls += 1
        return replace(call, id=call.id or self._id(self._calls))

    def _id(self, number: int) -> str:
        return f"call{number:05d}"
