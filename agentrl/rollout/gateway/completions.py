"""OpenAI's Chat Completions API."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

import json
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveInt, field_validator

from agentrl.episode import ToolCall
from agentrl.rollout.conversations import sent_call
from agentrl.rollout.gateway.api import Api
from agentrl.rollout.gateway.fields import (
    Arguments,
    OpenAiBody,
    Part,
    StopStrings,
    Text,
    Tool,
)
from agentrl.rollout.gateway.wire import Answer, ChatRequest, Json, SentMessage


class _Called(Part):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class _Call(Part):
    id: str
    function: _Called


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning_content: str = ""
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None

    def sent(self) -> SentMessage:
        calls = (ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls)
        reasoning = self.reasoning_content
        return SentMessage(self.role, self.content, reasoning, tuple(calls), self.tool_call_id)


class _Function(Tool):
    model_config = ConfigDict(extra="allow")  # such as transformers' `return`, which is shown too

    parameters: Json | None = None


class _Tool(Part):
    type: Literal["function"] = "function"
    function: _Function


class _StreamOptions(Part):
    include_usage: bool = False


class _Body(OpenAiBody):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] = []
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: StopStrings = []
    stream_options: _StreamOptions = _StreamOptions()
    store: bool = False
    seed: int | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    # Clients spell these out, so their defaults pass.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    modalities: list[Literal["text"]] = []
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0
    response_format: dict[Literal["type"], Literal["text"]] = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Completions(Api[_Body]):
    form = _Body

    def _request(self, body: _Body) -> ChatRequest:
        functions = (tool.function for tool in body.tools)
        return ChatRequest(
            id_prefix="chatcmpl-",
            model=body.model,
            messages=[message.sent() for message in body.messages],
            tools=[f.shown(parameters=f.parameters, **f.model_extra or {}) for f in functions],
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=body.stop,
            temperature=body.temperature,
            top_p=body.top_p,
        )

    def _wishes(self, body: _Body) -> Mapping[str, object]:
        return {
            "seed": body.seed is not None,
            "reasoning_effort": body.reasoning_effort,
            "verbosity": body.verbosity,
            "a tool's strict": any(tool.function.strict for tool in body.tools),
            "a message's name": any(m.name and m.role != "tool" for m in body.messages),
        }

    def _whole(self, body: _Body, request: ChatRequest, answer: Answer) -> Json:
        action = answer.action
        message: Json = {"role": "assistant", "content": str(action)}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if action.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [sent_call(call) for call in action.tool_calls]
        finish = "length" if action.cut_off else "tool_calls" if action.tool_calls else "stop"
        return {
            "id": answer.id,
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body.model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": answer.completion_tokens,
                "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def _stream(self, body: _Body, whole: Json) -> Iterator[str]:
        def chunk(*choices: Json, usage: Json | None = None) -> str:
            own = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
            return f"data: {json.dumps(whole | own)}\n\n"

        (choice,) = whole["choices"]
        message = dict(choice["message"])
        calls = enumerate(message.pop("tool_calls", ()))
        for delta in (message, *({"tool_calls": [{"index": i, **call}]} for i, call in calls)):
            yield chunk({"index": 0, "delta": delta, "finish_reason": None})
        yield chunk({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
        if body.stream_options.include_usage:
            yield chunk(usage=whole["usage"])
        yield "data: [DONE]\n\n"
