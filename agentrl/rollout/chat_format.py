"""What a model's chat template puts around messages and replies.

A reply is rendered as a marker, and its sampled ids later take the marker's place. So they are
never decoded and encoded again.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from agentrl.episode import Action, Message, ToolCall
from agentrl.errors import InputError, describe
from agentrl.rollout.encoder import REPLY_SLOT, ChatEncoder, ContextFullError
from agentrl.rollout.reply_format import THINK_TAGS, Reply, reply_format_of

REPLY = Message("assistant", "")
"""In a chat that is given to `ChatFormat`, this very object stands for a sampled reply."""

Tools = Sequence[Mapping[str, Any]]

_QUESTION = Message("user", "question")
_A_TOOL = {
    "name": "tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {}},
}
_A_VALUE = "a sample value"
_A_CALL = ToolCall("call00000", "tool", {"key": _A_VALUE})
_SOME_TOOLS: Tools = [{"type": "function", "function": _A_TOOL}]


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
        self._options = options
        variables = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        if unknown := sorted(options.keys() - variables):
            raise InputError(
                f"model.template_options.{unknown[0]}: the chat template has no such variable."
            )
        self._encoder = ChatEncoder(tokenizer, max_context)
        self._marker = self._encoder.reply_marker
        self._only_appends: dict[tuple[bool, bool, tuple[str, ...]], bool] = {}

        self._prompt = self._render([_QUESTION])
        before, _ = self._pieces([_QUESTION, REPLY, _QUESTION])
        # What the generation prompt has and the history lacks, such as R1's "<think>\n".
        self._opener = self._prompt[len(before) :] if self._prompt.startswith(before) else ""
        # And the reverse: Llama 2's space before a reply, which the model samples itself.
        self._lead = before[len(self._prompt) :] if before.rstrip() == self._prompt else ""
        # A base model's end-of-text token is often not the one that ends its template's turns.
        self._closing = self._pieces([_QUESTION, REPLY], prompt=False)[1]
        closing_token = self._encoder.continuation(self._closing.lstrip())[:1]
        self.stop_ids = eos_ids | self._encoder.special_ids.intersection(closing_token)
        if not self.stop_ids:
            raise InputError("The model names no token that ends a reply. Set its eos_token.")

    def decode(self, ids: Sequence[int]) -> str:
        """Ids beyond the tokenizer's, which a padded output layer can sample, spell nothing."""
        return str(self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def encode_text(self, text: str) -> list[int]:
        return self._encoder.continuation(self._encoder.escape(text))

    def fills_the_context(self, text: str) -> bool:
        try:
            return len(self.encode_text(text)) >= self._max_context
        except ContextFullError:
            return True

    def around_replies(
        self, chat: Sequence[Message], keep_reasoning: bool, tools: Tools
    ) -> list[list[int]]:
        """The ids before the first reply, between replies, and from the last to the next."""
        if tools and not self._presents_tools:
            raise InputError("The model's chat template ignores tools. Set agent.id to react.")
        joint = self._opener + self._marker if keep_reasoning else self._marker
        pieces: list[list[int]] = [[]]
        *earlier, last = self._pieces(chat, tools)
        text = joint.join([*(piece.removesuffix(self._lead) for piece in earlier), last])
        for token in self._encoder.encode(text):
            if token == REPLY_SLOT:
                pieces.append([])
            else:
                pieces[-1].append(token)
        return pieces

    def after_reply(
        self, new: Sequence[Message], system: Message | None, has_tools: bool
    ) -> list[int] | None:
        """The ids from a reply to the next, at a cost that does not grow with the chat.

        None if the template would also change what came before, or depends on it.
        """
        opening = [_QUESTION] if system is None else [system, _QUESTION]
        tools, roles = _SOME_TOOLS if has_tools else (), tuple(message.role for message in new)
        shape = (system is None, has_tools, roles)
        if shape not in self._only_appends:
            self._only_appends[shape] = self._probe_appending(opening, roles, tools)
        if not self._only_appends[shape]:
            return None
        return self._encoder.continuation(self._pieces([*opening, REPLY, *new], tools)[-1])

    def closed(self, reply: list[int], suffix: list[int]) -> list[int]:
        """What follows a reply, less the template's end marker if the model sampled that itself."""
        if reply and reply[-1] in self.stop_ids and reply[-1] in suffix[:3]:
            place = suffix.index(reply[-1])
            if not self.decode(suffix[:place]).strip():
                return suffix[place + 1 :]
        return suffix

    def ask(self, reply: list[int], text: str) -> list[int]:
        """The ids from the end of `reply`, through a user's message, to the next reply."""
        suffix = self._pieces([_QUESTION, REPLY, Message("user", text)])[-1]
        return self.closed(reply, self._encoder.continuation(suffix))

    @cached_property
    def before_reply(self) -> list[int]:
        """The ids from the end of a user's text to the reply."""
        return self._encoder.continuation(self._prompt.rpartition(_QUESTION.content)[2])

    def opened_reasoning(self, context: Sequence[int]) -> str:
        """The beginning of a reply's text, if the context has opened its reasoning."""
        tag = self.replies.open
        return f"{tag}\n" if self.decode(context[-16:]).rstrip().endswith(tag) else ""

    def written_reply(self, text: str) -> list[int]:
        """The ids that the model would have to sample to say `text`, with a stop token."""
        if self.replies is not THINK_TAGS:
            written = THINK_TAGS.parse(text)
            text = self.replies.render(written.answer, THINK_TAGS.reasoning(written))
        content = self._encoder.escape(text, only_special=True)
        whole = self._render([_QUESTION, {"role": "assistant", "content": content}], prompt=False)
        if whole.startswith(self._prompt):
            spelled = whole[len(self._prompt) :]
        else:  # the generation prompt opens the reasoning, or rules it out
            reply = self.replies.parse(content)
            spelled = reply.answer + self._closing
            if self._prompt.rstrip().endswith(self.replies.open):
                spelled = f"{self.replies.reasoning(reply)}\n{self.replies.close}\n\n{spelled}"
        ids = self._encoder.continuation(spelled)
        for place, token in enumerate(ids):
            if token in self.stop_ids:
                return ids[: place + 1]
        return [*self._encoder.continuation(spelled.rstrip()), min(self.stop_ids)]

    def asks_for_other_calls(self, tag: str, act: Callable[[Reply], Action]) -> bool:
        """By a call as the template writes it, or, if it writes none, by its text."""
        if not self._presents_tools:
            return False
        if chat := self._chat_with_a_call:
            written = chat[max(0, chat.rfind(tag, 0, chat.index(_A_VALUE))) :]
            parsed = act(Reply(written, written)).tool_calls
            return all(each.arguments != _A_CALL.arguments for each in parsed)
        return tag not in str(self._tokenizer.chat_template)

    @cached_property
    def _chat_with_a_call(self) -> str | None:
        """None if the template writes no calls."""
        reply = {"role": "assistant", "content": "", "tool_calls": [self._template_call(_A_CALL)]}
        with suppress(InputError):
            if _A_VALUE in (chat := self._render([_QUESTION, reply], _SOME_TOOLS, prompt=False)):
                return chat
        return None

    @cached_property
    def _presents_tools(self) -> bool:
        return self._render([_QUESTION], _SOME_TOOLS) != self._prompt

    def _probe_appending(
        self, opening: list[Message], roles: tuple[str, ...], tools: Tools
    ) -> bool:
        chat, expected = list(opening), self._pieces(opening, tools)
        opener = re.compile(rf"(\s|{self.replies.tags})*\Z")
        for turn in range(3):
            new = [Message(role, f"text {turn}.{i}", "call00000") for i, role in enumerate(roles)]
            chat += [REPLY, *new]
            expected.append(self._pieces([*opening, REPLY, *new], tools)[-1])
            pairs = zip(self._pieces(chat, tools), expected, strict=True)
            if any(opener.sub("", a) != opener.sub("", b) for a, b in pairs):
                return False
        return True

    def _pieces(self, chat: Sequence[Message], tools: Tools = (), prompt: bool = True) -> list[str]:
        pieces = self._render(chat, tools, prompt).split(self._marker)
        if len(pieces) != 1 + sum(message is REPLY for message in chat):
            raise InputError("The chat template does not show each assistant message once.")
        return pieces

    def _render(
        self, chat: Sequence[Message | dict[str, Any]], tools: Tools = (), prompt: bool = True
    ) -> str:
        messages = [m if isinstance(m, dict) else self._for_template(m) for m in chat]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=self._escaped(tools) or None,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **self._options,
                )
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise InputError(f"The chat template fails on [{roles}]. {describe(error)}") from error

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        return self._encoder.escape(value) if isinstance(value, str) else value

    def _for_template(self, message: Message) -> dict[str, Any]:
        content = self._marker if message is REPLY else self._encoder.escape(message.content)
        fields: dict[str, Any] = {"role": message.role, "content": content}
        if message.role == "tool" and message.tool_call_id is not None:
            fields["tool_call_id"] = self._encoder.escape(message.tool_call_id)
        if message.tool_calls:
            if self._chat_with_a_call is None:
                raise InputError("The chat template ignores tool calls. Set agent.id to react.")
            fields["tool_calls"] = list(map(self._template_call, message.tool_calls))
        return fields

    def _template_call(self, call: ToolCall) -> Any:
        function = {"name": call.name, "arguments": call.arguments}
        return self._escaped({"id": call.id, "type": "function", "function": function})
