"""OpenAI's Responses API."""

# ruff: noqa: RUF012 (pydantic copies its defaults)

import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from agentrl.episode import ToolCall
from agentrl.rollout.gateway.api import Api, named_event, with_replies_joined
from agentrl.rollout.gateway.fields import Arguments, OpenAiBody, Part, Settings, Text, Tool
from agentrl.rollout.gateway.response_output import events_of, output_of, usage_of
from agentrl.rollout.gateway.wire import (
    Answer,
    Answerer,
    ChatRequest,
    Json,
    RefusalError,
    SentMessage,
)

_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class _Item(Part):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "item_reference"
    ] = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Text = ""
    summary: Text = ""
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    arguments: Arguments = None
    output: Text = ""

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.require(*["id"] if self.is_reference else _REQUIRED.get(self.type, ()))
        return self

    def sent(self) -> SentMessage:
        if self.type == "reasoning":
            reasoning = self.content or self.summary or self.encrypted_content
            return SentMessage("assistant", reasoning=reasoning)
        if self.type == "function_call":
            call = ToolCall(self.call_id, self.name, self.arguments)
            return SentMessage("assistant", tool_calls=(call,))
        if self.type == "function_call_output":
            return SentMessage("tool", self.output, tool_call_id=self.call_id)
        return SentMessage(self.role, self.content)


class _Tool(Tool):
    type: Literal["function"]
    parameters: Json | None = None
    output_schema: Json | None = None


class _Reasoning(Settings):
    effort: str | None = None
    summary: str | None = None


class _TextOptions(Settings):
    format: dict[Literal["type"], Literal["text"]] = {}
    verbosity: str | None = None


class _Body(OpenAiBody):
    input: list[_Item] = []
    instructions: Text = ""
    previous_response_id: str | None = None
    store: bool = True
    tools: list[_Tool] = []
    max_output_tokens: PositiveInt | None = None
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    include: list[str] = []
    # These change no reply.
    stream_options: Json = {}
    client_metadata: Json = {}
    # Clients spell these out, so their defaults pass.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        """The others, but for the reasoning, ask about kinds of items that no response has."""
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported")
        return include


class Responses(Api[_Body]):
    form = _Body
    chat_field = "input"

    def __init__(self, answerer: Answerer) -> None:
        super().__init__(answerer)
        self._chats: dict[str, list[SentMessage]] = {}  # by the id of their last response
        self._items: dict[str, SentMessage] = {}

    def _request(self, body: _Body) -> ChatRequest:
        system = [SentMessage("system", body.instructions)] if body.instructions else []
        new = with_replies_joined(map(self._piece, body.input))
        return ChatRequest(
            id_prefix="resp_",
            model=body.model,
            messages=[*system, *self._chat_of(body.previous_response_id), *new],
            tools=[
                t.shown(parameters=t.parameters, output_schema=t.output_schema) for t in body.tools
            ],
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            max_tokens=body.max_output_tokens,
            stop=[],
            temperature=body.temperature,
            top_p=body.top_p,
        )

    def _chat_of(self, response_id: str | None) -> list[SentMessage]:
        if response_id is not None and response_id not in self._chats:
            problem = f"previous_response_id: this episode has stored no response {response_id}."
            raise RefusalError(problem, 400, "previous_response_id", "previous_response_not_found")
        return [] if response_id is None else self._chats[response_id]

    def _piece(self, item: _Item) -> SentMessage:
        if item.is_reference:
            if item.id not in self._items:
                raise self._bad_chat(f"no response of this episode has the item {item.id}")
            return self._items[item.id]
        if item.type == "reasoning":  # some clients send it back without its text
            return self._items.get(item.encrypted_content or item.id) or item.sent()
        return item.sent()

    def _wishes(self, body: _Body) -> Mapping[str, object]:
        return {
            "reasoning.effort": body.reasoning.effort,
            "text.verbosity": body.text.verbosity,
            "a tool's strict": any(tool.strict for tool in body.tools),
        }

    def _whole(self, body: _Body, request: ChatRequest, answer: Answer) -> Json:
        output = output_of(answer, with_summary=body.reasoning.summary not in (None, "none"))
        pieces = {item["id"]: _Item.model_validate(item).sent() for item in output}
        self._items |= pieces
        if body.store:  # instructions hold for one call only
            chat = request.messages[bool(body.instructions) :]
            self._chats[answer.id] = chat + with_replies_joined(pieces.values())
        is_cut = answer.action.cut_off
        echoed = {"model", "metadata", "previous_response_id", "max_output_tokens", "store"}
        return body.model_dump(include={*echoed, "tool_choice", "parallel_tool_calls"}) | {
            "id": answer.id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "instructions": body.instructions or None,
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
            "output": output,
            "usage": usage_of(answer),
        }

    def _stream(self, body: _Body, whole: Json) -> Iterator[str]:
        for number, event in enumerate(events_of(whole)):
            yield named_event(event | {"sequence_number": number})
