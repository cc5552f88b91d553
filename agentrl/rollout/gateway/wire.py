"""OpenAI's chat completions as they cross the wire: what a request may say, and the answers."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from agentrl.episode import Action, ToolCall
from agentrl.redaction import for_the_model
from agentrl.rollout.conversations import sent_call
from agentrl.rollout.transcript import shared_length
from agentrl.textfiles import valid_unicode


class RefusalError(Exception):
    """A request that gets an error in OpenAI's form, and is no turn."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Wire(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class _Function(_Wire):
    name: str
    arguments: str = "{}"


class _SentCall(_Wire):
    id: str
    function: _Function

    def parsed(self) -> ToolCall:
        arguments: Any = self.function.arguments
        with suppress(ValueError, RecursionError):  # shown to the model as it is
            arguments = json.loads(arguments)
        return ToolCall(self.id, self.function.name, arguments)


class SentMessage(_Wire):
    """Other fields are passed over: clients send back whatever came with a reply."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[_SentCall] = []
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        if isinstance(content, list):
            if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
                raise ValueError("only text parts are supported")
            content = "\n".join(part["text"] for part in content)
        return for_the_model(valid_unicode(content)) if isinstance(content, str) else content

    def action(self) -> Action:
        return Action(self.content, (call.parsed() for call in self.tool_calls))


class _StreamOptions(_Wire):
    include_usage: bool = False


class ChatRequest(_Wire):
    model_config = ConfigDict(extra="forbid")

    messages: Annotated[list[SentMessage], Field(min_length=1)]
    model: str = "policy"
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # The recipe decides how to sample, since the loss depends on it.
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(None, gt=0, le=1)
    seed: int | None = None
    # These change no reply.
    user: str | None = None
    metadata: dict[str, Any] = {}
    store: bool = False
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    # Clients spell these out, so their defaults pass.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    modalities: list[Literal["text"]] = []
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0
    response_format: dict[Literal["type"], Literal["text"]] = {}

    @field_validator("messages")
    @classmethod
    def _no_prefill(cls, messages: list[SentMessage]) -> list[SentMessage]:
        if messages[-1].role == "assistant":
            raise ValueError("the last is the assistant's, and a reply cannot be continued")
        return messages

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all(isinstance(t.get("function"), dict) and "name" in t["function"] for t in tools):
            raise ValueError("each tool must be a function with a name")
        return tools


class RequestParser:
    """One episode's. Each call sends its whole chat again, and only what is new is checked."""

    def __init__(self) -> None:
        self._sent: list[Any] = []
        self._checked: list[SentMessage] = []

    def parse(self, body: bytes) -> ChatRequest:
        with _as_refusals():
            fields = json.loads(body)
            sent = fields.get("messages") if isinstance(fields, dict) else None
            if isinstance(sent, list):
                known = shared_length(sent, self._sent)
                fields["messages"] = self._checked[:known] + sent[known:]
            request = ChatRequest.model_validate(fields)
        self._sent, self._checked = sent or [], request.messages
        return request


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "the body"
        why = problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("extra_forbidden", "too_long"):
            why = "this field is not supported. Leave it out"
        elif problem["type"] == "literal_error":
            why = f"only {problem['ctx']['expected']} is supported"
        raise RefusalError(f"{field}: {why}.", param=field) from None
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"The body is not JSON: {error}") from None


@dataclass(frozen=True)
class Answer:
    id: str
    model: str
    action: Action
    reasoning: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    def whole(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message(), "finish_reason": self.finish_reason}
        return self._envelope("chat.completion", [choice]) | {"usage": self._usage()}

    def chunks(self, with_usage: bool) -> Iterator[dict[str, Any]]:
        kind, message = "chat.completion.chunk", self._message()
        calls = enumerate(message.pop("tool_calls", ()))
        for delta in (message, *({"tool_calls": [{"index": i, **call}]} for i, call in calls)):
            yield self._envelope(kind, [{"index": 0, "delta": delta, "finish_reason": None}])
        yield self._envelope(kind, [{"index": 0, "delta": {}, "finish_reason": self.finish_reason}])
        if with_usage:
            yield self._envelope(kind, []) | {"usage": self._usage()}

    def _message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": str(self.action)}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.action.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [sent_call(call) for call in self.action.tool_calls]
        return message

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        about = {"id": self.id, "object": kind, "created": int(time.time()), "model": self.model}
        return about | {"choices": choices}

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
