"""`${...}` in a recipe: how much it may copy, and keeping what it reads out of the run folder."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from agentrl.errors import InputError
from agentrl.redaction import BLANK, note_variable, without_secrets

Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""

MAX_COPIED_VALUES, MAX_COPIED_CHARACTERS = 100_000, 2**24
_OPENING = re.compile(r"(\\*)\$\{")
_TARGET = re.compile(r"\$\{\s*(?:oc\.(?!env)[\w.]+:\s*['\"]?)?([\w.\[\]-]+)(?![\w.\[\]:-])")
_DEFAULT = re.compile(r"(\$\{oc\.env:\w+),.{8,}\}")


def leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(tree, Mapping | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, (*place, key))
    else:
        yield place, tree


def at(tree: Any, place: Place) -> Any:
    for key in place:
        tree = tree[key]
    return tree


def put(tree: Any, place: Place, value: Any) -> None:
    at(tree, place[:-1])[place[-1]] = value


def is_reference(value: object) -> bool:
    return isinstance(value, str) and any(len(m[1]) % 2 == 0 for m in _OPENING.finditer(value))


def escaped(text: str) -> str:
    """What resolves to just this text."""
    if re.fullmatch(r"\\*\?\?\?", text):
        return f"\\{text}"
    return _OPENING.sub(lambda match: match[1] * 2 + r"\${", text)


def refuse_many_copies(written: dict[str, Any]) -> None:
    """Before they are made: ten copies of ten copies soon fill the memory."""
    sizes: dict[Place, tuple[int, int]] = {}

    def copied_by(place: Place, text: str) -> Iterator[tuple[int, int]]:
        return (size(_target(written, place, name)) for name in _TARGET.findall(text))

    def size(place: Place) -> tuple[int, int]:
        if place not in sizes:
            sizes[place], parts = (0, 0), list[tuple[int, int]]()  # a cycle is OmegaConf's to name
            for inner, value in leaves(at(written, place), place):
                parts += [(1, len(str(value))), *copied_by(inner, str(value))]
            sizes[place] = sum(n for n, _ in parts), sum(n for _, n in parts)
        return sizes[place]

    values = characters = 0
    for place, value in leaves(written):
        for more_values, more_characters in copied_by(place, value) if is_reference(value) else ():
            values, characters = values + more_values, characters + more_characters
            if values > MAX_COPIED_VALUES or characters > MAX_COPIED_CHARACTERS:
                raise InputError(
                    f"{'.'.join(map(str, place))}: ${{...}} may copy {MAX_COPIED_VALUES:,} values "
                    f"and {MAX_COPIED_CHARACTERS:,} characters in a recipe, and this is more."
                )


def _target(written: Any, origin: Place, name: str) -> Place:
    """As far as it can be followed without resolving anything."""
    dots = len(name) - len(name.lstrip("."))
    place = origin[:-dots] if dots else ()
    for part in re.findall(r"[^.\[\]]+", name):
        node = at(written, place)
        if isinstance(node, dict) and part in node:
            place = (*place, part)
        elif isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            place = (*place, int(part))
        else:
            return place if isinstance(node, str) else origin
    return place


def kept_references(written: dict[str, Any], resolved: dict[str, Any]) -> dict[Place, str]:
    """Where a value comes from the environment or from a secret, what to store in its place."""
    texts = {place: text for place, text in leaves(written) if is_reference(text)}
    read = {str(at(resolved, place)): text for place, text in texts.items() if "oc.env" in text}
    for place, text in texts.items():
        for name in re.findall(r"oc\.env:\s*(\w+)", text) if "options" in place else ():
            note_variable(name)
    safe = dict(leaves(without_secrets(resolved)))
    secrets = [str(value) for place, value in leaves(resolved) if safe[place] == BLANK]
    kept = {}
    for place, text in texts.items():
        value = at(resolved, place)
        if "oc.env" in text:
            kept[place] = text
        elif isinstance(value, dict | list):
            kept |= {p: read[str(each)] for p, each in leaves(value, place) if str(each) in read}
        elif any(part and part in str(value) for part in (*read, *secrets)):
            kept[place] = text
    return {place: _without_literal_secrets(text, safe.get(place)) for place, text in kept.items()}


def _without_literal_secrets(text: str, safe_value: object) -> str:
    if BLANK in str(safe_value):
        text = _DEFAULT.sub(r"\1}", text)
    if safe_value == BLANK and not re.fullmatch(r"(\w+ )?\$\{[^{}]*\}", text):
        return BLANK
    return str(without_secrets({"": text})[""])
