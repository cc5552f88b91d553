"""What it takes to be one of the gateway's APIs."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Generic, TypeVar

from agentrl.rollout.gateway.fields import Body, as_refusals
from agentrl.rollout.gateway.wire import (
    Answer,
    Answerer,
    ChatRequest,
    Json,
    RefusalError,
    SentMessage,
)
from agentrl.rollout.transcript import shared_length

BodyT = TypeVar("BodyT", bound=Body)


class Api(ABC, Generic[BodyT]):
    """One episode's. Each call sends its whole chat again, and only what is new is checked."""

    form: type[BodyT]
    chat_field = "messages"

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._sent: list[Any] = []
        self._checked: list[Any] = []

    async def reply(self, data: bytes) -> Json | str:
        """Text is a stream of server-sent events."""
        body, request = self._read(data)
        whole = self._whole(body, request, await self._answerer.complete(request))
        return "".join(self._stream(body, whole)) if body.stream else whole

    def count(self, data: bytes) -> int:
        return self._answerer.count(self._read(data)[1])

    def _read(self, data: bytes) -> tuple[BodyT, ChatRequest]:
        with as_refusals():
            fields = json.loads(data)
            sent = fields.get(self.chat_field) if isinstance(fields, dict) else None
            if isinstance(sent, list):
                known = shared_length(sent, self._sent)
                fields[self.chat_field] = self._checked[:known] + sent[known:]
            body = self.form.model_validate(fields)
        if isinstance(sent, list):
            self._sent, self._checked = sent, getattr(body, self.chat_field)
        request = self._request(body)
        if not request.messages:
            raise self._bad_chat("it is empty")
        if request.messages[-1].role == "assistant":
            raise self._bad_chat("the last is the assistant's, and a reply cannot be continued")
        for name, value in self._wishes(body).items():
            if value:
                warn_of_no_effect(name)
        return body, request

    def _bad_chat(self, why: str) -> RefusalError:
        return RefusalError(f"{self.chat_field}: {why}.", param=self.chat_field)

    @abstractmethod
    def _request(self, body: BodyT) -> ChatRequest: ...

    @abstractmethod
    def _wishes(self, body: BodyT) -> Mapping[str, object]:
        """Fields that only a hosted model can heed, and that clients send without being told to."""

    @abstractmethod
    def _whole(self, body: BodyT, request: ChatRequest, answer: Answer) -> Json: ...

    @abstractmethod
    def _stream(self, body: BodyT, whole: Json) -> Iterator[str]: ...


def openai_error(refusal: RefusalError) -> Json:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    about = {"type": kind, "param": refusal.param, "code": refusal.code}
    return {"error": {"message": str(refusal), **about}}


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def with_replies_joined(pieces: Iterable[SentMessage]) -> list[SentMessage]:
    """One reply may come as several pieces: its reasoning, its text and each of its calls."""
    messages: list[SentMessage] = []
    for piece in pieces:
        last = messages[-1] if messages else None
        is_new = piece.role != "assistant" or piece.reasoning
        if is_new or last is None or last.role != "assistant" or (last.content and piece.content):
            messages.append(piece)
        else:
            calls = last.tool_calls + piece.tool_calls
            messages[-1] = replace(last, content=last.content + piece.content, tool_calls=calls)
    return messages


@cache  # once for each field
def warn_of_no_effect(field: str) -> None:
    logging.getLogger(__name__).warning(
        "The agent sends %s, which has no effect on the model in training.", field
    )
