"""A whole question and its right answers, from a row that holds them in parts."""

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from .grading import gold_texts

_BEFORE = ("instruction", "passage", "context", "body")
_AFTER = ("question", "problem", "input", "choices", "options")
_OWN = {"prompt", "answer", "raw_answer", "solution", "data_source"}
# A bare small letter is more often a variable.
_OPTION_COLUMN = re.compile(r"(?i:(?:option|choice)[ _]?([a-z]))|([A-Z])")
_LABEL = re.compile(r"\A\(?[A-Z][.):]\s*")
_log = logging.getLogger(__name__)


def whole_question(task: Mapping[str, Any]) -> Any:
    """Text, or messages whose last one has the parts that none had."""
    prompt, row = task["prompt"], _columns(task)
    known = {*_OWN, *_BEFORE, *_AFTER}
    unseen = (name for name, value in row.items() if value not in (prompt, task.get("answer")))
    _list_once(frozenset(name for name in unseen if name.lower() not in known))
    row = {name.lower(): value for name, value in row.items() if not _is_copy(value, prompt)}
    texts = [prompt] if isinstance(prompt, str) else [str(each["content"]) for each in prompt]

    def parts(names: tuple[str, ...]) -> list[str]:
        spelled = dict.fromkeys(_spelled(row[name]) for name in names if name in row)
        return [part for part in spelled if not any(_stands_in(text, part) for text in texts)]

    whole = "\n\n".join([*parts(_BEFORE), texts[-1], *parts(_AFTER)])
    if isinstance(prompt, str):
        return whole
    return prompt if whole == texts[-1] else [*prompt[:-1], {**prompt[-1], "content": whole}]


def right_answers(task: Mapping[str, Any], choices_from: int | None) -> list[str]:
    """A gold that is the number or the text of a choice stands for that choice's letter."""
    row = {name.lower(): value for name, value in _columns(task).items()}
    choices = _by_label(row.get("choices", row.get("options")))
    golds = gold_texts(task.get("answer"))
    if not choices or len(golds) > 1 or (gold := golds[0]) in choices:
        return golds
    labels = list(choices)
    named = [label for label in labels if _LABEL.sub("", str(choices[label])).strip() == gold]
    if not gold.isdecimal() or (named and choices_from is None and isinstance(task["answer"], str)):
        return [gold, *named]
    if choices_from is None:
        if int(gold) <= len(labels):  # no row shows whether its file counts from 0 or from 1
            raise ValueError(
                f"the answer {gold} may be a choice's number: set env.options.choices_from to the "
                "first choice's number (0 for MMLU, or 1), or give a choice's letter or its text "
                "as a string"
            )
        return [gold, *named]
    if not 0 <= (place := int(gold) - choices_from) < len(labels):
        raise ValueError(f"the answer {gold} is no choice's number, counting from {choices_from}")
    return [labels[place]]


def _columns(task: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not empty, with a column for each option made into one."""
    row = {name: value for name, value in task.items() if value not in (None, "", [], {})}
    names = {(f[1] or f[2]).upper(): f[0] for f in map(_OPTION_COLUMN.fullmatch, row) if f}
    letters = list(takewhile(names.__contains__, ascii_uppercase))
    if len(letters) > 1 and not {"choices", "options"} & set(map(str.lower, row)):
        row["options"] = {letter: row.pop(names[letter]) for letter in letters}
    return row


def _is_copy(value: Any, prompt: Any) -> bool:
    """Messages may have been read from a column of JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return bool(value == prompt or json.loads(value) == prompt)
    return False


def _stands_in(text: str, part: str) -> bool:
    """As whole lines or sentences: 17 is not given by "Is it above 17?"."""
    whole = rf"(?:^|(?<=[.?!:] )){re.escape(part.strip())}(?:$|(?<=[.?!])\s)"
    return part.strip() in text and bool(re.search(whole, text, re.MULTILINE))


def _by_label(part: Any) -> dict[str, Any]:
    if isinstance(part, Mapping) and {"label", "text"} <= part.keys():  # as in ARC
        part = dict(zip(part["label"], part["text"], strict=True))
    elif isinstance(part, list) and len(part) <= len(ascii_uppercase):
        part = dict(zip(ascii_uppercase, part, strict=False))
    items = part.items() if isinstance(part, Mapping) else ()
    return {str(label): text for label, text in items if text is not None}


def _spelled(part: Any) -> str:
    choices = _by_label(part)
    if isinstance(part, list) and (
        not choices or str(part[0]).lstrip("(").startswith(("A.", "A)", "A:"))
    ):
        return "\n".join(map(str, part))
    if isinstance(part, list | Mapping):
        return "\n".join(f"{label}. {text}" for label, text in choices.items())
    return str(part)


@cache
def _list_once(columns: frozenset[str]) -> None:
    if columns:
        _log.warning("The model does not see these columns: %s.", ", ".join(sorted(columns)))
