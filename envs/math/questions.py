"""A whole question, from a row that holds it in parts."""

import logging
from collections.abc import Mapping
from functools import cache
from string import ascii_uppercase
from typing import Any

_BEFORE, _AFTER = ("context", "body"), ("input", "choices", "options")
_OWN = {"prompt", "answer", "solution", "data_source"}
_log = logging.getLogger(__name__)


def whole_question(task: Mapping[str, Any]) -> Any:
    """Text, or messages whose last one has the parts that none had."""
    prompt = task["prompt"]
    row = {name.lower(): value for name, value in task.items() if value}
    unseen = (name for name, value in row.items() if value not in (prompt, task["answer"]))
    _list_once(frozenset(unseen) - {*_OWN, *_BEFORE, *_AFTER})
    texts = [prompt] if isinstance(prompt, str) else [str(each["content"]) for each in prompt]

    def parts(names: tuple[str, ...]) -> list[str]:
        spelled = (_spelled(row[name]) for name in names if row.get(name, prompt) != prompt)
        return [part for part in spelled if not any(part in text for text in texts)]

    whole = "\n\n".join([*parts(_BEFORE), texts[-1], *parts(_AFTER)])
    if isinstance(prompt, str):
        return whole
    return prompt if whole == texts[-1] else [*prompt[:-1], {**prompt[-1], "content": whole}]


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
