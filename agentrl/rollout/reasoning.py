"""Telling a reply's reasoning from its answer."""

import re

OPEN, CLOSE = "<think>", "</think>"
_TAGS = re.compile(f"({OPEN}|{CLOSE})")


def strip_reasoning(text: str) -> str:
    """What a reply says outside `<think>...</think>`.

    Reasoning that never closes runs to the end. A closing tag on its own ends reasoning that began
    before the text did, as it does under templates that open it in the prompt.
    """
    if OPEN not in text and CLOSE not in text:
        return text
    answer: list[str] = []
    inside = False
    for part in _TAGS.split(text):
        if part == CLOSE and not inside:
            answer.clear()
        if part in (OPEN, CLOSE):
            inside = part == OPEN
        elif not inside:
            answer.append(part)
    return "".join(answer).lstrip()


def with_reasoning(answer: str, reasoning: object) -> str:
    """One text, from a message that holds its reasoning in a field of its own."""
    return f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{answer}" if reasoning else answer
