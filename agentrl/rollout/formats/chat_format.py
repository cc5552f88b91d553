"""The token ids that a model's chat template puts around messages and replies.

A reply is rendered as a marker, and its sampled ids later take the marker's place. So they are
never decoded and encoded again.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from agentrl.episode import Message
from agentrl.errors import InputError
from agentrl.rollout.formats.call_format import CallFormat
from agentrl.rollout.formats.call_values import Tools as Tools
from agentrl.rollout.formats.chat_template import QUESTION, REPLY, RESULT, ChatTemplate
from agentrl.rollout.formats.encoder import ChatEncoder, ContextFullError
from agentrl.rollout.formats.reply_format import THINK_TAGS, Reply, reply_format_of
from agentrl.rollout.formats.template_calls import SOME_TOOLS, Fields

Tokenized = dict[tuple[bool, str], list[int]]
"""The ids of a chat's pieces, by whether a piece follows a reply, and its text."""


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        eos_ids: frozenset[int],
        options: Mapping[str, Any],
        max_context: float = math.inf,
    ) -> None:
        """Text that is far past `max_context` raises ContextFullError, and is not tokenized."""
        self._tokenizer, self._max_context = tokenizer, max_context
        self.replies = reply_format_of(str(tokenizer.chat_template))
        self._encoder = ChatEncoder(tokenizer, max_context)
        self.template = ChatTemplate(tokenizer, options, self._encoder)
        self._only_appends: dict[tuple[bool, bool, tuple[str, ...]], bool] = {}

        self._prompt = self.template.render([QUESTION])
        before, after = self.template.pieces([QUESTION, REPLY, QUESTION])
        # What the history has and the generation prompt lacks: Llama 2's space before a reply.
        self._lead = before[len(self._prompt) :] if before.rstrip() == self._prompt else ""
        self._openers: dict[bool, str | None] = {}
        # A base model's end-of-text token is often not the one that ends its template's turns.
        self._closing = self.template.pieces([QUESTION, REPLY], prompt=False)[1]
        self._endings = self._special_start(self._closing)
        if not self._closing.strip():  # GLM ends a reply by naming who speaks next
            self._endings = self._special_start(after)
            with suppress(InputError):
                self._endings += self._special_start(
                    self.template.pieces([QUESTION, REPLY, RESULT])[1]
                )
        self.stop_ids = eos_ids.union(self._endings)
        if not self.stop_ids:
            raise InputError("The model names no token that ends a reply. Set its eos_token.")

    @property
    def call_format(self) -> CallFormat | None:
        """None if the template asks for calls in a form that is not known."""
        return self.template.calls.format

    def parse(self, text: str, has_tools: bool) -> Reply:
        return self.replies.parse(text, self.call_format if has_tools else None)

    def decode(self, ids: Sequence[int]) -> str:
        """Ids beyond the tokenizer's, which a padded output layer can sample, spell nothing."""
        return str(self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def encode_text(self, text: str) -> list[int]:
        return self._encoder.continuation(self._encoder.escape(text))

    def encode_answer(self, text: str) -> list[int]:
        return self._encoder.continuation(
            self._encoder.escape(text, self.template.call_format.markup)
        )

    def fills_the_context(self, text: str) -> bool:
        try:
            return len(self.encode_text(text)) >= self._max_context
        except ContextFullError:
            return True

    def around_replies(
        self, chat: Sequence[Message], keep_reasoning: bool, tools: Tools, known: Tokenized
    ) -> list[list[int]]:
        """The ids before the first reply, between replies, and from the last to the next.

        Only text that is not `known` is tokenized. That is left with the pieces of this chat.
        """
        if tools:
            self.template.require_tools()
        self.template.refuse_hidden_results(chat)
        *earlier, last = self.template.pieces(chat, tools)
        if keep_reasoning:
            follow = (chat[n - 1].role for n, message in enumerate(chat) if message is REPLY)
            earlier = list(map(self._as_prompted, earlier, follow))
        else:
            earlier = [piece.removesuffix(self._lead) for piece in earlier]
        # No token spans a reply, so the ids of a piece depend on nothing around it.
        keys = [(place > 0, text) for place, text in enumerate([*earlier, last])]
        for unused in known.keys() - keys:
            del known[unused]
        for follows, text in keys:
            if (follows, text) not in known:
                encode = self._encoder.continuation if follows else self._encoder.encode
                known[follows, text] = encode(text)
        return [known[key] for key in keys]

    def after_reply(
        self, new: Sequence[Message], system: Message | None, has_tools: bool
    ) -> list[int] | None:
        """The ids from a reply to the next, at a cost that does not grow with the chat.

        None if the template would also change what came before, or depends on it.
        """
        opening = [QUESTION] if system is None else [system, QUESTION]
        tools, roles = SOME_TOOLS if has_tools else (), tuple(message.role for message in new)
        shape = (system is None, has_tools, roles)
        if shape not in self._only_appends:
            self.template.refuse_hidden_results(new)
            self._only_appends[shape] = self._probe_appending(opening, roles, tools)
        if not self._only_appends[shape]:
            return None
        return self._encoder.continuation(self.template.pieces([*opening, REPLY, *new], tools)[-1])

    def closed(self, reply: list[int], suffix: list[int]) -> list[int]:
        """What follows a reply, less the template's end marker if the model sampled that itself."""
        if reply and reply[-1] in self.stop_ids and reply[-1] in suffix[:3]:
            place = suffix.index(reply[-1])
            if not self.decode(suffix[:place]).strip():
                return suffix[place + 1 :]
        if (
            suffix[:1] == self._endings[:1]
            and self.decode(reply[-1:]) == self.template.call_format.other_ending
        ):
            return suffix[1:]
        return suffix

    def joined(self, reply: list[int], suffix: list[int]) -> tuple[list[int], list[int]]:
        """The reply and what follows it. One that names the wrong next speaker loses that token."""
        rest = self.closed(reply, suffix)
        names_speaker = not self._closing.strip() and reply[-1:] and reply[-1] in self._endings
        return (reply[:-1] if names_speaker and len(rest) == len(suffix) else reply), rest

    def ask(self, reply: list[int], text: str) -> list[int]:
        """The ids from the end of `reply`, through a user's message, to the next reply."""
        suffix = self.template.pieces([QUESTION, REPLY, Message("user", text)])[-1]
        return self.closed(reply, self._encoder.continuation(suffix))

    @cached_property
    def before_reply(self) -> list[int]:
        """The ids from the end of a user's text to the reply."""
        return self._encoder.continuation(self._prompt.rpartition(QUESTION.content)[2])

    def opened_reasoning(self, context: Sequence[int]) -> str:
        """The beginning of a reply's text, if the context has opened its reasoning."""
        tag = self.replies.open
        return f"{tag}\n" if self.decode(context[-16:]).rstrip().endswith(tag) else ""

    def written_reply(self, text: str, context: Sequence[int] | None = None) -> list[int]:
        """The ids that the model would have to sample to say `text`, with a stop token."""
        if self.replies is not THINK_TAGS:
            written = THINK_TAGS.parse(text, self.call_format)
            if written.answer != text:
                text = self.replies.render(written.answer, THINK_TAGS.reasoning(written))
        has_calls = bool(self.template.call_format.opening.search(self.parse(text, True).answer))
        markup = (
            self.replies.open,
            self.replies.close,
            *self.template.call_format.markup * has_calls,
        )
        reply = self.parse(self._encoder.escape(text, markup), has_calls)
        opens = self._prompt.rstrip().endswith(self.replies.open)
        if opens and context is not None and not self.opened_reasoning(context):
            spelled = reply.text + self._closing  # R1 opens none after a tool's result
        elif (shown := self._as_in_history(reply, has_calls)) is not None:
            spelled = shown
        else:  # the generation prompt opens the reasoning, or rules it out
            spelled, gap = reply.answer + self._closing, "\n" * self._prompt.endswith("\n")
            if opens:
                thought = self.replies.reasoning(reply)
                spelled = f"{thought}{gap}{self.replies.close}{gap * 2}{spelled}"
        ids = self._encoder.continuation(spelled)
        for place, token in enumerate(ids):
            if token in self.stop_ids:
                return ids[: place + 1]
        ending = self._endings[-1 if has_calls else 0] if self._endings else min(self.stop_ids)
        return [*self._encoder.continuation(spelled.rstrip()), ending]

    def _as_in_history(self, reply: Reply, has_calls: bool) -> str | None:
        """None if the template's history does not continue its generation prompt."""
        messages: list[Fields] = [{"content": reply.text}]
        if reply.answer and reply.text.endswith(reply.answer):
            # A template would trim calls, and split them at any reasoning tag that they quote.
            answer = self._encoder.reply_marker if has_calls else reply.answer
            messages = [{"content": reply.text.removesuffix(reply.answer) + answer}]
            if thought := self.replies.reasoning(reply):
                messages.insert(0, {"content": answer, "reasoning_content": thought})
        for fields in messages:
            whole = self.template.render([QUESTION, {"role": "assistant"} | fields], prompt=False)
            said = whole.removeprefix(self._prompt)
            before_answer = said.rpartition(fields["content"].strip() or said or " ")[0]
            if said != whole and fields.get("reasoning_content", "") in before_answer:
                return said.replace(self._encoder.reply_marker, reply.answer)
        return None

    def _as_prompted(self, piece: str, role: str) -> str:
        """What precedes a reply in the history, with the opener that it was sampled after."""
        if (after_result := role == "tool") not in self._openers:
            chat = [QUESTION, REPLY, RESULT] if after_result else [QUESTION]
            prompt, history = (
                self.template.pieces(chat)[-1],
                self.template.pieces([*chat, REPLY, QUESTION])[-2],
            )
            stem = self.replies.without_opener(history)
            self._openers[after_result] = prompt[len(stem) :] if prompt.startswith(stem) else None
        opener = self._openers[after_result]
        return piece if opener is None else self.replies.without_opener(piece) + opener

    def _special_start(self, text: str) -> list[int]:
        first = self._encoder.continuation(text.lstrip())[:1]
        return first if self._encoder.special_ids.issuperset(first) else []

    def _probe_appending(
        self, opening: list[Message], roles: tuple[str, ...], tools: Tools
    ) -> bool:
        chat, expected = list(opening), self.template.pieces(opening, tools)
        stem = self.replies.without_opener
        for turn in range(3):
            new = [Message(role, f"text {turn}.{i}", "call00000") for i, role in enumerate(roles)]
            chat += [REPLY, *new]
            expected.append(self.template.pieces([*opening, REPLY, *new], tools)[-1])
            pairs = zip(self.template.pieces(chat, tools), expected, strict=True)
            if any(stem(a) != stem(b) for a, b in pairs):
                return False
        return True
