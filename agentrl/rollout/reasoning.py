"""Telling a reply's reasoning from its answer."""

import re

OPEN, CLOSE = "<think>", "</think>"
_JSON_STRING = r'[:,\[]\s*"(?:[^"\\\n]|\\.)*"(?=\s*[,\]}])'
_TAG_OR_STRING = re.compile(f"{OPEN}|{CLOSE}|{_JSON_STRING}")


def strip_reasoning(text: str) -> str:
    """What a reply says outside `<think>...</think>`.

    Reasoning that never closes runs to the end. A closing tag on its own ends reasoning that began
    before the text did, as it does under templates that open it in the prompt. In a JSON string, as
    in a tool's arguments, a tag is text.
    """
    if OPEN not in text and CLOSE not in text:
        return text
    answer, place = list[str](), 0
    while found := _TAG_OR_STRING.search(text, place):
        before, place = text[place : found.start()], found.end()
        if found[0] == CLOSE:
            answer.clear()
        elif found[0] == OPEN:
            answer.append(before)
            place = end + len(CLOSE) if (end := text.find(CLOSE, place)) >= 0 else len(text)
        else:
            answer += [before, found[0]]
    return "".join([*answer, text[place:]]).lstrip()


def with_reasoning(answer: str, reasoning: object) -> str:
    """One text, from a message that holds its reasoning in a field of its own."""
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{answer}" if reasoning else answer
