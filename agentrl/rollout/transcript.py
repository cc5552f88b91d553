"""One episode's chat, as messages and as the ids that the engine sees."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentrl.episode import Message
from agentrl.rollout.formats.chat_format import ChatFormat, Tokenized, Tools
from agentrl.rollout.formats.chat_template import REPLY
from agentrl.rollout.formats.reply_format import Reply


class Context(NamedTuple):
    ids: list[int]
    kept: int
    """How many leading ids it shares with the previous context and reply."""


class _SampledReply(NamedTuple):
    message: Message
    ids: list[int]
    """What later contexts show of it."""


def shared_length(first: list[Any], second: list[Any]) -> int:
    """Of what both start with."""
    start, end = 0, min(len(first), len(second))
    while start < end and first[start : start + 256] == second[start : start + 256]:
        start += 256
    return next((i for i in range(start, end) if first[i] != second[i]), end)


def through_stop_string(text: str, stop: Sequence[str]) -> str:
    ends = [text.index(string) + len(string) for string in stop if string in text]
    return text[: min(ends, default=len(text))]


class Transcript:
    def __init__(self, chat: ChatFormat, keep_reasoning: bool, tools: Tools = ()) -> None:
        self.messages: list[Message] = []
        self._chat = chat
        self._keep_reasoning = keep_reasoning
        self._stop_strings: Sequence[str] = ()
        self._tools = tools
        self._replies: dict[int, _SampledReply] = {}  # by the id() of the message
        # Kept apart, so that a turn copies the history only once.
        self._last_context: list[int] = []
        self._last_reply: list[int] = []
        # Where the messages after the last reply start, while the history has only grown.
        self._unseen: int | None = None
        self._pieces: dict[tuple[Message | None, ...], list[int] | None] = {}
        self._tokenized: Tokenized = {}

    def rewrite(self, messages: Sequence[Message]) -> None:
        self.messages, self._unseen = list(messages), None

    def context(self) -> Context:
        """The ids to sample the next reply from."""
        if self._keep_reasoning and self._unseen is not None:
            system = self.messages[0] if self.messages[0].role == "system" else None
            new = self.messages[self._unseen :]
            suffix = self._chat.after_reply(new, system, has_tools=bool(self._tools))
            if suffix is not None:
                before, (reply, rest) = (
                    self._last_context,
                    self._chat.joined(self._last_reply, suffix),
                )
                return Context(before + (reply + rest), len(before) + len(reply))
        ids = self._render_all()
        return Context(ids, shared_length(ids, self._last_context + self._last_reply))

    def add_reply(self, context: Context, sampled: list[int]) -> Reply:
        stop = sampled[-1:] if sampled[-1] in self._chat.stop_ids else []
        body = sampled[: len(sampled) - len(stop)]
        text = self._chat.decode(body)
        said = through_stop_string(text, self._stop_strings)
        opener = self._chat.opened_reasoning(context.ids)
        reply = self._chat.parse(opener + said, bool(self._tools))

        message, shown = Message("assistant", said), sampled
        if not self._keep_reasoning:
            message = Message("assistant", reply.answer)
            answer = self._chat.parse(opener + text, bool(self._tools)).answer
            shown = self._ids_of_ending(body, answer) + stop
        self.messages.append(message)
        self._replies[id(message)] = _SampledReply(message, shown)
        self._last_context, self._last_reply = context.ids, sampled
        self._unseen = len(self.messages)
        return reply

    def _render_all(self) -> list[int]:
        chat = [REPLY if id(message) in self._replies else message for message in self.messages]
        replies = [self._replies[id(m)].ids for m in self.messages if id(m) in self._replies]
        pieces = self._known_pieces(chat) if replies and self._keep_reasoning else None
        first, *suffixes = pieces or self._chat.around_replies(
            chat, self._keep_reasoning, self._tools, self._tokenized
        )
        ids = list(first)
        for reply, suffix in zip(replies, suffixes, strict=True):
            for part in self._chat.joined(reply, suffix):
                ids += part
        return ids

    def _known_pieces(self, chat: list[Message]) -> list[list[int]] | None:
        """Under a template that only appends, what a rewrite leaves is not rendered again."""
        stretches: list[list[Message]] = [[]]
        for message in chat:
            if message is REPLY and stretches[-1]:
                stretches.append([])
            elif message.role == "assistant":  # its form may depend on what follows
                return None
            else:
                stretches[-1].append(message)
        system, pieces = chat[0] if chat[0].role == "system" else None, list[list[int]]()
        for stretch in stretches:
            key = (system, REPLY, *stretch) if pieces else tuple(stretch)
            if key not in self._pieces:
                self._pieces[key] = (
                    self._chat.after_reply(stretch, system, has_tools=bool(self._tools))
                    if pieces
                    else self._chat.around_replies(stretch, True, self._tools, {})[0]
                )
            if (piece := self._pieces[key]) is None:
                return None
            pieces.append(piece)
        return pieces

    def _ids_of_ending(self, ids: list[int], answer: str) -> list[int]:
        """The last of `ids` that spell `answer`; fresh ids only if no token boundary allows it."""
        decode = self._chat.decode
        start = bisect_left(
            range(len(ids)), True, key=lambda i: len(decode(ids[i:])) <= len(answer)
        )
        encode = self._chat.encode_answer if self._tools else self._chat.encode_text
        return ids[start:] if decode(ids[start:]) == answer else encode(answer)
