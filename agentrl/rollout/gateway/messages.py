"""Anthropic's Messages API."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from agentrl.episode import ToolCall
from agentrl.rollout.gateway.api import Api, named_event, with_replies_joined
from agentrl.rollout.gateway.fields import Body, Part, Settings, StopStrings, Text, Tool
from agentrl.rollout.gateway.message_output import events_of, message_of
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


class _Thread(Settings):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Body(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Text = ""
    thread: _Thread | None = None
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
        self._threads: dict[str, ChatRequest] = {}  # by the id of their last reply

    def _request(self, body: _Body) -> ChatRequest:
        system = [SentMessage("system", body.system)] if body.system else []
        pieces = (piece for message in body.messages for piece in self._pieces(message))
        request = ChatRequest(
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
        if body.thread is None or body.thread.type == "create":
            return request
        if (earlier := self._threads.get(body.thread.previous_message_id)) is None:
            raise RefusalError("thread.previous_message_id: this episode has no such thread.")
        if system or request.tools:
            raise RefusalError("system, tools: a thread keeps those that it was created with.")
        return replace(request, messages=earlier.messages + request.messages, tools=earlier.tools)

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
        thinking = None
        # A client that asks for no thinking takes the first block for the text.
        if answer.reasoning and body.thinking.is_on:
            self._reasoning[answer.id] = answer.reasoning
            thinking = "" if body.thinking.display == "omitted" else answer.reasoning
        whole = message_of(request, answer, thinking)
        if body.thread is not None:
            (reply,) = with_replies_joined(self._pieces(_Message.model_validate(whole)))
            chat = [*request.messages, replace(reply, reasoning=answer.reasoning)]
            self._threads[answer.id] = replace(request, messages=chat)
        return whole

    def _stream(self, body: _Body, whole: Json) -> Iterator[str]:
        return map(named_event, events_of(whole))
