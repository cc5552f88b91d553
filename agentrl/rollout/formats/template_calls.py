"""Which format of calls a chat template has: the one that reads back a call that it writes."""

import json
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from agentrl.episode import Action, ToolCall
from agentrl.errors import InputError
from agentrl.rollout.formats.call_format import CallFormat
from agentrl.rollout.formats.call_values import Tools
from agentrl.rollout.formats.family_calls import FORMATS, HERMES, FencedDeepSeek

Fields = dict[str, Any]
"""A message, as a template takes it."""

_A_VALUE = "a sample value"
A_CALL = ToolCall("call00000", "tool", {"key": _A_VALUE})
_A_TOOL = {
    "name": "tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {}},
}
SOME_TOOLS: Tools = [{"type": "function", "function": _A_TOOL}]
_QUESTION = {"role": "user", "content": "question"}


class TemplateCalls:
    format: CallFormat | None = None
    """None if the template asks for calls in a form that is not known."""

    def __init__(
        self, render: Callable[[list[Fields], Tools], str], source: str, tokens: Collection[str]
    ) -> None:
        """`tokens` are the tokenizer's added ones."""
        self._render, self._marker = render, secrets.token_hex(12)
        self._as_text: bool | None = None  # how it takes arguments, if it writes calls at all
        self._start, self._ending = 0, ""
        self.presents_tools = True  # even if it fails on these: the real ones will tell
        with suppress(InputError):
            self.presents_tools = render([_QUESTION], SOME_TOOLS) != render([_QUESTION], ())
        self._probe()
        if self._as_text is None:  # so go by its text
            usual = (HERMES, FencedDeepSeek())
            self.format = next((each for each in usual if each.markup[0] in source), None)
        # R1's distillations have its template, but neither its tokens nor its training for calls.
        can_instruct = (
            self.format and self.format.instructions(()) and self.format.markup[0] in tokens
        )
        if not (self.presents_tools or can_instruct):
            self.format = HERMES

    def message(self, content: str, calls: Sequence[ToolCall]) -> Fields:
        if self._as_text is None:
            raise InputError("The chat template ignores tool calls. Set agent.id to react.")
        return self._message(content, calls, self._as_text)

    def _message(self, content: str, calls: Sequence[ToolCall], as_text: bool) -> Fields:
        def fields(call: ToolCall) -> Fields:
            given = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
            function = {"name": call.name, "arguments": given}
            call_id = (self.format or HERMES).shown_id(call.id)
            return {"id": call_id, "type": "function", "function": function}

        return {"role": "assistant", "content": content, "tool_calls": list(map(fields, calls))}

    def _probe(self) -> None:
        for as_text in (False, True):
            try:
                chat = self._render([_QUESTION, self._message("", [A_CALL], as_text)], SOME_TOOLS)
            except InputError:
                continue
            if (place := chat.find(_A_VALUE)) < 0:
                continue
            if self._as_text is None:
                self._as_text = as_text
            for each in (kind(self._written) for kind in FORMATS):
                openings = [found for found in each.opening.finditer(chat) if found.end() < place]
                for opening in openings[-1:]:
                    (call, *_), end = each.read(chat, opening.end())
                    if (call.name, call.arguments) == (A_CALL.name, A_CALL.arguments):
                        self.format, self._as_text = each, as_text
                        self._start, self._ending = opening.start(), chat[end:].lstrip()
                        return

    def _written(self, action: Action) -> str:
        """A marker stands for the text, which the template would search for reasoning."""
        reply = self.message(self._marker if action else "", action.tool_calls)
        chat = self._render([_QUESTION, reply], SOME_TOOLS).removesuffix(self._ending)
        _, shows_text, calls = chat.partition(self._marker)
        return action + calls if shows_text else chat[self._start :]
