"""Lists and ranges on the command line."""

import re

from agentrl.errors import InputError

_PIECES = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", re.DOTALL)


def split_list(text: str) -> list[str]:
    """At each comma that is outside quotes and brackets."""
    items, depth = [""], 0
    for piece in _PIECES.findall(text):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items]


def split_call(text: str) -> tuple[str, list[str]]:
    """The name and the `key=value` items of `gigpo(gamma=0.9)`, or of a name alone."""
    call = re.fullmatch(r"(.+?)\((.*)\)", text, re.DOTALL)
    return (call[1], list(filter(None, split_list(call[2])))) if call else (text, [])


def parse_steps(text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", text)
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not steps:
        raise InputError(f"--steps: '{text}' is neither a step nor a range such as 10-20.")
    return steps
