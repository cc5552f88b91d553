"""A model's chat template as text: what it makes of messages, and what it cannot show."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from agentrl.episode import Action, Message
from agentrl.errors import InputError, describe
from agentrl.rollout.formats.call_format import CallFormat
from agentrl.rollout.formats.call_values import Tools
from agentrl.rollout.formats.encoder import ChatEncoder
from agentrl.rollout.formats.family_calls import HERMES
from agentrl.rollout.formats.template_calls import A_CALL, Fields, TemplateCalls

REPLY = Message("assistant", "")
"""In a chat that is to be rendered, this very object stands for a sampled reply."""

QUESTION = Message("user", "question")
RESULT = Message("tool", "a sample result", A_CALL.id)
_SYSTEM = Message("system", "a sample rule")


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], encoder: ChatEncoder) -> None:
        self._tokenizer, self._options, self._encoder = tokenizer, options, encoder
        self._marker = encoder.reply_marker
        variables = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        if unknown := sorted(options.keys() - variables):
            raise InputError(
                f"model.template_options.{unknown[0]}: the chat template has no such variable."
            )

    @cached_property
    def calls(self) -> TemplateCalls:
        template, tokens = str(self._tokenizer.chat_template), self._tokenizer.get_added_vocab()
        return TemplateCalls(self._apply, template, tokens)

    @property
    def call_format(self) -> CallFormat:
        return self.calls.format or HERMES

    def pieces(self, chat: Sequence[Message], tools: Tools = (), prompt: bool = True) -> list[str]:
        """The text before, between and after the replies."""
        answered = {n - 1 for n, m in enumerate(chat) if m.role == "tool" and chat[n - 1] is REPLY}
        if answered and self._stand_in:
            message, text = self._stand_in
            shown = [message if n in answered else each for n, each in enumerate(chat)]
            whole = self.render(shown, tools, prompt).replace(text, self._marker)
        else:
            whole = self.render(chat, tools, prompt)
        pieces = whole.split(self._marker)
        if len(pieces) != 1 + sum(message is REPLY for message in chat):
            raise InputError("The chat template does not show each assistant message once.")
        return pieces

    def render(
        self, chat: Sequence[Message | Fields], tools: Tools = (), prompt: bool = True
    ) -> str:
        messages = [m if isinstance(m, dict) else self._for_template(m) for m in chat]
        tools = self._escaped(tools)
        if (
            tools
            and not self.calls.presents_tools
            and (text := self.call_format.instructions(tools))
        ):
            own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
        if [m["role"] for m in messages[:2]] == ["system", "user"] and not self._shows_system:
            text = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages[:2] = [{"role": "user", "content": text}]
        return self._apply(messages, tools, prompt)

    def require_tools(self) -> None:
        if not (self.calls.presents_tools or self.call_format.instructions(())):
            raise InputError("The model's chat template ignores tools. Set agent.id to react.")

    def refuse_hidden_results(self, chat: Sequence[Message]) -> None:
        if any(message.role == "tool" for message in chat) and self._hides_results:
            raise InputError("The chat template leaves out tool results. Set agent.id to react.")

    @cached_property
    def _stand_in(self) -> tuple[Fields, str] | None:
        """A reply with a call, and its text, for templates that want one before any results."""
        call = replace(A_CALL, arguments={"key": self._marker})
        if self.call_format.results_need_calls:
            with suppress(InputError):  # DeepSeek's first templates write no call, or only one
                message = self.calls.message("", [call])
                text = self.call_format.spell(Action("", [call]))
                if self.render([QUESTION, message, RESULT, message, RESULT]).count(text) == 2:
                    return message, text
        return None

    @cached_property
    def _hides_results(self) -> bool:
        with suppress(InputError):
            return RESULT.content not in self.pieces([QUESTION, REPLY, RESULT])[-1]
        return False

    @cached_property
    def _shows_system(self) -> bool:
        with suppress(InputError):
            chat = list(map(self._for_template, [_SYSTEM, QUESTION]))
            return _SYSTEM.content in self._apply(chat, prompt=True)
        return False

    def _apply(self, messages: list[Fields], tools: Tools = (), prompt: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools or None,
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

    def _for_template(self, message: Message) -> Fields:
        if message is REPLY:
            return {"role": message.role, "content": self._marker}
        fields = {"role": message.role, "content": message.content}
        if message.tool_calls:
            fields = self.calls.message(message.content, message.tool_calls)
        call_id = (
            self.call_format.shown_id(message.tool_call_id) if message.role == "tool" else None
        )
        if call_id is not None:
            fields["tool_call_id"] = call_id
        return {name: self._escaped(value) for name, value in fields.items()}
