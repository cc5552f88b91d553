"""How a model marks the reasoning in a reply. A `CallFormat` is the same for calls."""

import re
from dataclasses import dataclass

from agentrl.rollout.formats.call_format import CallFormat

_JSON_STRING = r'[:,\[]\s*"(?:[^"\\\n]|\\.)*"(?=\s*[,\]}])'


@dataclass(frozen=True)
class Reply:
    """A model's reply, as `Agent.act` receives it."""

    text: str
    """All that the model wrote, without its stop token. It includes a `<think>` from the prompt."""
    answer: str
    """The part of `text` outside the reasoning."""


@dataclass(frozen=True)
class ReplyFormat:
    open: str = "<think>"
    close: str = "</think>"
    gap: str = "\n"

    def parse(self, text: str, calls: CallFormat | None = None) -> Reply:
        """In a JSON string, or in a call in the format `calls`, a tag is text."""
        if self.open not in text and self.close not in text:
            return Reply(text, text)
        # Hermes's calls are left to the strings, so that an unclosed one hides no closing tag.
        call = "(?!)" if calls is None or calls.recovers() else calls.opening.pattern
        marks = re.compile(f"{self.tags}|(?P<call>{call})|{_JSON_STRING}")
        answer, place = list[str](), 0
        while found := marks.search(text, place):
            before, place = text[place : found.start()], found.end()
            if found[0] == self.close:
                answer.clear()
            elif found[0] == self.open:
                answer.append(before)
                end = text.find(self.close, place)
                place = end + len(self.close) if end >= 0 else len(text)
            else:
                if calls is not None and found["call"] is not None:
                    place = calls.read(text, place)[1]
                answer += [before, text[found.start() : place]]
        return Reply(text, "".join([*answer, text[place:]]).lstrip())

    def render(self, answer: str, reasoning: object) -> str:
        """One text, from a message that holds its reasoning in a field of its own."""
        gap = self.gap
        return (
            f"{self.open}{gap}{reasoning}{gap}{self.close}{gap * 2}{answer}"
            if reasoning
            else answer
        )

    def reasoning(self, reply: Reply) -> str:
        return re.sub(self.tags, "", reply.text.removesuffix(reply.answer)).strip()

    @property
    def tags(self) -> str:
        """A pattern for either."""
        return f"{re.escape(self.open)}|{re.escape(self.close)}"

    def without_opener(self, text: str) -> str:
        """Less the tags and spaces at its end, which templates put before a reply in many ways."""
        while (rest := text.rstrip().removesuffix(self.close).removesuffix(self.open)) != text:
            text = rest
        return text


THINK_TAGS = ReplyFormat()
"""Also the form of a reply that was written for no model in particular."""
_FORMATS = (THINK_TAGS, ReplyFormat("[THINK]", "[/THINK]", gap=""))


def reply_format_of(text: str) -> ReplyFormat:
    """`text` is a chat template, or a reply's reasoning."""
    return next((each for each in _FORMATS if each.close in text), THINK_TAGS)


def strip_reasoning(text: str) -> str:
    """What a reply says outside `<think>...</think>`.

    Reasoning that never closes runs to the end. A closing tag on its own ends reasoning that began
    before the text did, as it does under templates that open it in the prompt. In a JSON string, as
    in a tool's arguments, a tag is text.
    """
    return THINK_TAGS.parse(text).answer
