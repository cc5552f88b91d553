"""From the messages that a client sends back to the ids that were sampled for them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import groupby
from typing import cast

from agentrl.env.outcomes import as_message
from agentrl.episode import Action, Episode, Message
from agentrl.errors import InputError
from agentrl.rollout.agent import Agent, AgentFactory
from agentrl.rollout.conversations import OpenConversation, TokenConversation
from agentrl.rollout.gateway.api import warn_of_no_effect
from agentrl.rollout.gateway.wire import ChatRequest, SentMessage
from agentrl.rollout.transcript import Context, shared_length
from agentrl.textfiles import valid_unicode


@dataclass
class Chat:
    """A conversation that is ready for its next reply."""

    agent: Agent
    conversation: TokenConversation
    key: bytes = b""
    """A digest of the tools and of all messages so far."""
    unseen: list[Message] = field(default_factory=list)
    """The messages since the last sampled reply."""


class Chats:
    """One episode's chats. A reply keeps its ids wherever all that led to it is sent again."""

    def __init__(
        self, episode: Episode, make_agent: AgentFactory, open_conversation: OpenConversation
    ) -> None:
        self._episode, self._make_agent, self._open = episode, make_agent, open_conversation
        # Two replies to one chat may differ only in their reasoning, so that is the inner key.
        self._sampled: dict[bytes, dict[str, list[int]]] = {}
        # For a reply that comes back after other messages than it had, as after a handoff.
        self._by_mark: dict[bytes, list[int]] = {}
        # So that a chat that only grows is not rendered again. A second branch is rebuilt.
        self._waiting: dict[bytes, Chat] = {}
        self._last_sent: list[SentMessage] = []
        self._last_keys: list[bytes] = []

    def chat_for(self, request: ChatRequest, *, apart: bool = False) -> Chat:
        """One that is `apart` is built anew, and leaves the waiting chats as they are."""
        sent = request.messages
        keys = [_extended(b"", request.tools)]  # keys[n] stands for the first n messages
        if keys == self._last_keys[:1]:
            keys = self._last_keys[: 1 + shared_length(sent, self._last_sent)]
        for message in sent[len(keys) - 1 :]:
            keys.append(_extended(keys[-1], _gist(message.role, message.action())))
        self._last_sent, self._last_keys = sent, keys
        replies = [n for n, message in enumerate(sent) if self._is_reply(message, keys[n + 1])]

        done = next((n + 1 for n in reversed(replies) if keys[n + 1] in self._waiting), None)
        if apart or done is None or any(len(self._sampled.get(key, ())) > 1 for key in keys):
            done = next((n for n, m in enumerate(sent) if m.role == "assistant"), len(sent))
            chat = self._begin(sent[:done], request)
        else:
            chat = self._waiting.pop(keys[done])
        for place in (n for n in replies if n >= done):
            _observe(chat, sent[done:place])
            context = chat.conversation.context()
            ids = self._reply_ids(chat, context, sent[place], keys[place + 1])
            chat.conversation.add_reply(context, ids)
            chat.unseen, done = [], place + 1
        _observe(chat, sent[done:])
        chat.key = keys[-1]
        return chat

    def remember(self, chat: Chat, action: Action, reasoning: str, ids: list[int]) -> None:
        key = _extended(chat.key, _gist("assistant", action))
        self._sampled.setdefault(key, {})[reasoning] = ids
        self._waiting[key] = Chat(chat.agent, chat.conversation)
        if reasoning or action.tool_calls:
            self._by_mark[_mark(action, reasoning)] = ids

    def _is_reply(self, message: SentMessage, key: bytes) -> bool:
        """Whether it goes into the context as ids, and not as a message for the template."""
        if key in self._sampled or message.tool_calls:
            return True
        return bool(message.reasoning) and self._moved(message) is not None

    def _moved(self, reply: SentMessage) -> list[int] | None:
        ids = self._by_mark.get(_mark(reply.action(), reply.reasoning))
        if ids is None and reply.reasoning:
            warn_of_no_effect("reasoning with a reply that was edited or written elsewhere")
        return ids

    def _reply_ids(self, chat: Chat, context: Context, reply: SentMessage, key: bytes) -> list[int]:
        if sampled := self._sampled.get(key):
            return sampled.get(reply.reasoning.strip()) or [*sampled.values()][-1]
        if moved := self._moved(reply):
            return moved
        if (text := chat.agent.spell(reply.action())) == reply.content:
            raise InputError("The history has tool calls. Set agent.id to tool_calling or react.")
        return chat.conversation.setup.chat.written_reply(valid_unicode(text), context.ids)

    def _begin(self, opening: Sequence[SentMessage], request: ChatRequest) -> Chat:
        agent, seen = self._make_agent(), [_message(each) for each in opening]
        messages = agent.start(seen, {"tools": request.tools}, self._episode.task)
        conversation = self._open(self._episode, agent, None)
        assert isinstance(conversation, TokenConversation)
        conversation.messages += map(as_message, messages)
        return Chat(agent, conversation, unseen=seen)


def _observe(chat: Chat, sent: Sequence[SentMessage]) -> None:
    """What the AgentLoop does before each reply."""
    conversation, seen = chat.conversation, [_message(each) for each in sent]
    chat.unseen += seen
    for is_written_reply, run in groupby(seen, lambda message: message.role == "assistant"):
        said = list(run)
        messages = said if is_written_reply else chat.agent.observe(said, {})
        conversation.messages += map(as_message, messages)
    if (rewritten := chat.agent.rewrite(tuple(conversation.messages))) is not None:
        conversation.rewrite(cast(Sequence[Message], rewritten))  # async agents are refused


def _message(sent: SentMessage) -> Message:
    role = "system" if sent.role == "developer" else sent.role
    return Message(role, sent.content, sent.tool_call_id)


def _gist(role: str, said: Action) -> object:
    """Without what clients change in a reply as they pass it back: spacing, and ids of calls."""
    if role != "assistant":
        return role, said
    return role, said.strip(), [(call.name, call.arguments) for call in said.tool_calls]


def _mark(reply: Action, reasoning: str) -> bytes:
    """Its text alone might be anyone's, but not with its calls' ids or its reasoning."""
    own = [call.id for call in reply.tool_calls] or reasoning.strip()
    return _extended(b"", (_gist("assistant", reply), own))


def _extended(key: bytes, value: object) -> bytes:
    return blake2b(key + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
