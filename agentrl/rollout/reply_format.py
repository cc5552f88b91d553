"""How a model marks the reasoning in a reply. An agent's `act` and `spell` do so for calls."""

import re
from dataclasses import dataclass
from functools import cached_property

_JSON_STRING = r'[:,\[]\s*"(?:[^"\\\n]|\\.)*"(?=\s*[,\]}])'


@dataclass(frozen=True)
class Reply:
    text: str
    """All that the model wrote, without its stop token, after any `<think>` of the prompt's."""
    answer: str
    """The part outside its reasoning."""


@dataclass(frozen=True)
class ReplyFormat:
    open: str = "<think>"
    close: str = "</think>"

    def parse(self, text: str) -> Reply:
        if self.open not in text and self.close not in text:
            return Reply(text, text)
        answer, place = list[str](), 0
        while found := self._tag_or_string.search(text, place):
            before, place = text[place : found.start()], found.end()
            if found[0] == self.close:
                answer.clear()
            elif found[0] == self.open:
                answer.append(before)
                end = text.find(self.close, place)
                place = end + len(self.close) if end >= 0 else len(text)
            else:
                answer += [before, found[0]]
        return Reply(text, "".join([*answer, text[place:]]).lstrip())

    def render(self, answer: str, reasoning: object) -> str:
        """One text, from a message that holds its reasoning in a field of its own."""
        return f"{self.open}\n{reasoning}\n{self.close}\n\n{answer}" if reasoning else answer

    def reasoning(self, reply: Reply) -> str:
        return re.sub(self.tags, "", reply.text.removesuffix(reply.answer)).strip()

    @property
    def tags(self) -> str:
        """A pattern for either."""
        return f"{re.escape(self.open)}|{re.escape(self.close)}"

    @cached_property
    def _tag_or_string(self) -> re.Pattern[str]:
        return re.compile(f"{self.tags}|{_JSON_STRING}")


THINK_TAGS = ReplyFormat()
"""Also the form of a reply that was written for no model in particular."""
_FORMATS = (THINK_TAGS, ReplyFormat("[THINK]", "[/THINK]"))


def reply_format_of(chat_template: str) -> ReplyFormat:
    return next((each for each in _FORMATS if each.close in chat_template), THINK_TAGS)


def strip_reasoning(text: str) -> str:
    """What a reply says outside `<think>...</think>`.

    Reasoning that never closes runs to the end. A closing tag on its own ends reasoning that began
    before the text did, as it does under templates that open it in the prompt. In a JSON string, as
    in a tool's arguments, a tag is text.
    """
    return THINK_TAGS.parse(text).answer
