"""A whole question, from a row that holds it in parts."""

import logging
from collections.abc import Mapping
from functools import cache
from string import ascii_uppercase
from typing import Any

_BEFORE, _AFTER = ("context", "body"), ("input", "choices", "options")
_OWN = {"prompt", "answer", "solution", "data_source"}
_log = logging.getLogger(__name__)


def whole_question(task: Mapping[str, Any]) -> str:
    question = task["prompt"]
    row = {name.lower(): value for name, value in task.items() if value}

    def parts(names: tuple[str, ...]) -> list[str]:
        texts = (_spelled(row[name]) for name in names if row.get(name, question) != question)
        return [text for text in texts if text not in question]

    unseen = (name for name, value in row.items() if value not in (question, task["answer"]))
    _list_once(frozenset(unseen) - {*_OWN, *_BEFORE, *_AFTER})
    return "\n\n".join([*parts(_BEFORE), question, *parts(_AFTER)])


def _spelled(part: Any) -> str:
    if isinstance(part, Mapping) and {"label", "text"} <= part.keys():  # as in ARC
        part = dict(zip(part["label"], part["text"], strict=True))
    elif isinstance(part, list):
        is_labelled = str(part[0]).lstrip("(").startswith(("A.", "A)", "A:"))
        if is_labelled or len(part) > len(ascii_uppercase):
            return "\n".join(map(str, part))
        part = dict(zip(ascii_uppercase, part, strict=False))
    if isinstance(part, Mapping):
        return "\n".join(f"{label}. {text}" for label, text in part.items() if text is not None)
    return str(part)


@cache
def _list_once(columns: frozenset[str]) -> None:
    if columns:
        _log.warning("The model does not see these columns: %s.", ", ".join(sorted(columns)))
