"""Anthropic's Messages API."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from agentrl.episode import ToolCall
from agentrl.rollout.gateway.api import Api, named_event, with_replies_joined
from agentrl.rollout.gateway.fields import Body, Part, Settings, StopStrings, Text, Tool
from agentrl.rollout.gateway.wire import (
    Answer,
    Answerer,
    ChatRequest,
    Json,
    RefusalError,
    SentMessage,
)

_REQUIRED = {"text": ("text",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}
_ROLES = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}
_ERRORS = {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
# Claude Code's note to Anthropic's servers. It differs in each call, so each would open a row.
_BILLING = "x-anthropic-billing-header"


class _Block(Part):
    type: Literal["text", "thinking", "tool_use", "tool_result"]
    text: Text = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Text = ""
    is_error: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.require(*_REQUIRED.get(self.type, ()))
        return self

    def result(self) -> SentMessage:
        """Chat templates have no flag for an error, so the text must say it."""
        is_unsaid = self.is_error and not self.content.startswith("Error")
        text = f"Error: {self.content}" if is_unsaid else self.content
        return SentMessage("tool", text, tool_call_id=self.tool_use_id)


class _Message(Part):
    role: Literal["system", "user", "assistant"]
    content: list[_Block]

    @field_validator("content", mode="before")
    @classmethod
    def _as_blocks(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in self.content:
            if (role := _ROLES.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block must be the {role}'s")
        return self


class _Tool(Tool):
    type: Literal["custom"] = "custom"
    input_schema: Json
    input_examples: list[Json] | None = None
    # These change no reply.
    cache_control: Json = {}
    eager_input_streaming: bool = False


class _ToolChoice(Settings):
    type: Literal["auto", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class _Thinking(Settings):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


class _KeepThinking(Settings):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _Body(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Text = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings = []
    thinking: _Thinking = _Thinking()
    output_config: dict[Literal["effort"], str] = {}
    # These change no reply.
    context_management: dict[Literal["edits"], list[_KeepThinking]] = {}
    cache_control: Json = {}
    inference_geo: str | None = None
    speed: str | None = None

    @field_validator("system", mode="before")
    @classmethod
    def _without_billing(cls, system: Any) -> Any:
        match system:
            case [{"text": str(text)}, *rest] if text.startswith(_BILLING):
                return rest
        return system


class Messages(Api[_Body]):
    form = _Body

    def __init__(self, answerer: Answerer) -> None:
        super().__init__(answerer)
        self._reasoning: dict[str, str] = {}  # by signature, since a client may not get the text

    def _request(self, body: _Body) -> ChatRequest:
        system = [SentMessage("system", body.system)] if body.system else []
        pieces = (piece for message in body.messages for piece in self._pieces(message))
        return ChatRequest(
            id_prefix="msg_",
            model=body.model,
            messages=system + with_replies_joined(pieces),
            tools=[
                t.shown(parameters=t.input_schema, input_examples=t.input_examples)
                for t in body.tools
            ],
            tool_choice=body.tool_choice.type,
            parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
            temperature=body.temperature,
            top_p=body.top_p,
        )

    def _pieces(self, message: _Message) -> Iterator[SentMessage]:
        if not message.content:
            yield SentMessage(message.role)
        for kind, blocks in groupby(message.content, lambda block: block.type):
            if kind == "text":
                yield SentMessage(message.role, "\n".join(block.text for block in blocks))
            elif kind == "thinking":
                thoughts = (self._reasoning.get(b.signature, b.thinking) for b in blocks)
                yield SentMessage("assistant", reasoning="\n".join(thoughts))
            elif kind == "tool_use":
                calls = (ToolCall(block.id, block.name, block.input) for block in blocks)
                yield SentMessage("assistant", tool_calls=tuple(calls))
            else:
                yield from (block.result() for block in blocks)

    def _wishes(self, body: _Body) -> Mapping[str, object]:
        return {
            "thinking.type: disabled": body.thinking.model_fields_set and not body.thinking.is_on,
            "thinking.budget_tokens": body.thinking.budget_tokens,
            "output_config.effort": body.output_config,
            "a tool's strict": any(tool.strict for tool in body.tools),
        }

    def _whole(self, body: _Body, request: ChatRequest, answer: Answer) -> Json:
        action, blocks = answer.action, list[Json]()
        # A client that asks for no thinking takes the first block for the text.
        if answer.reasoning and body.thinking.is_on:
            self._reasoning[answer.id] = answer.reasoning
            shown = "" if body.thinking.display == "omitted" else answer.reasoning
            blocks.append({"type": "thinking", "thinking": shown, "signature": answer.id})
        if action or not action.tool_calls:
            blocks.append({"type": "text", "text": str(action)})
        for call in action.tool_calls:
            about = {"id": call.id, "name": call.name, "input": call.arguments}
            blocks.append({"type": "tool_use", **about})
        stop = next((each for each in request.stop if action.reply.endswith(each)), None)
        reason = "tool_use" if action.tool_calls else "stop_sequence" if stop else "end_turn"
        reason = "max_tokens" if action.cut_off else reason
        usage = {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens}
        return {
            "id": answer.id,
            "type": "message",
            "role": "assistant",
            "model": body.model,
            "content": blocks,
            "stop_reason": reason,
            "stop_sequence": stop if reason == "stop_sequence" else None,
            "usage": usage | {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0},
        }

    def _stream(self, body: _Body, whole: Json) -> Iterator[str]:
        return map(named_event, _events(whole))


def anthropic_error(refusal: RefusalError) -> Json:
    # Clients look for these words, to know that they must shorten the chat.
    words = "prompt is too long. " if refusal.code == "context_length_exceeded" else ""
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{words}{refusal}"}}


def _events(message: Json) -> Iterator[Json]:
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    unknown = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": message | dict.fromkeys(ending) | unknown}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}
