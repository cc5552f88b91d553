"""A call to the gateway and its answer, in the one form that every API is read into."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from agentrl.episode import Action, ToolCall

Json = dict[str, Any]


class RefusalError(Exception):
    """A request that gets an error in its API's form, and is no turn."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


@dataclass(frozen=True)
class SentMessage:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None

    def action(self) -> Action:
        return Action(self.content, self.tool_calls)


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    id_prefix: str
    """Clients tell kinds of objects apart by how their ids begin."""
    model: str
    messages: list[SentMessage]
    tools: list[Json]
    """In the form that chat templates take."""
    tool_choice: Literal["auto", "none"]
    parallel_tool_calls: bool
    max_tokens: int | None
    stop: list[str]
    temperature: float | None
    top_p: float | None


@dataclass(frozen=True)
class Answer:
    id: str
    action: Action
    reasoning: str
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Answerer(Protocol):
    async def complete(self, request: ChatRequest) -> Answer: ...

    def count(self, request: ChatRequest) -> int:
        """The tokens of the context that `complete` would sample from. It is no turn."""
