"""Keeping evaluation tasks apart from training tasks."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from agentrl.env.tasks.files import TaskRow, TaskTable, identity
from agentrl.env.tasks.tables import plain_name
from agentrl.seeds import derive_seed

QUESTION_COLUMNS = (
    "prompt",
    "instruction",
    "input",
    "context",
    "passage",
    "body",
    "choices",
    "options",
)
_MOST_HELD_OUT, _ONE_IN = 64, 10
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_MARKUP = re.compile(r"\\(boxed|text|left|right)|[\s${}]|(?<=\d),(?=\d{3})")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOut:
    """The evaluation's tasks. A row is `in` it if it is a copy of one of them."""

    keys: set[int]
    """A run stores these, for a later start's `before`."""
    key: Callable[[TaskRow], int]

    def __contains__(self, row: TaskRow) -> bool:
        return self.key(row) in self.keys


class Splits(NamedTuple):
    train: TaskTable | None
    eval: TaskTable | None
    held_out: HeldOut


def as_given(train: TaskTable | None, given: TaskTable | None) -> Splits:
    """No row leaves either table."""
    if given is None:
        return Splits(train, None, HeldOut(set(), _question_key))
    key = _task_key(*filter(None, (train, given)))
    return Splits(train, given, HeldOut(set(given.keys(key)), key))


def held_apart(
    train: TaskTable | None,
    given: TaskTable | None,
    evaluates: bool,
    before: list[int] | None = None,
) -> Splits:
    """Without `given` rows, a fixed sample of the training rows is kept for evaluation.

    A run keeps the sample that it had `before`, since it has trained on the others.
    """
    if train is None or (given is None and not evaluates):
        return as_given(train, given)
    found = train.keys(key := _task_key(*filter(None, (train, given))))
    if given is None:
        places = {each: place for place, each in enumerate(found)}
        sample = sorted(places, key=derive_seed)[: min(_MOST_HELD_OUT, len(places) // _ONE_IN)]
        kept = _kept_before(train, found, set(before or ()))
        places = kept if kept or before == [] else {each: places[each] for each in sample}
        held = set(places)
        if held:
            _log.warning("%d tasks of tasks.train are kept for evaluation alone.", len(held))
        else:
            _log.warning("tasks.train is too small to spare tasks for evaluation. Set tasks.eval.")
        given = train.subset(sorted(places.values()))
    else:
        held = set(given.keys(key))
        if count := sum(each in held for each in found):
            _log.warning("%d rows of tasks.train are in tasks.eval, and are not trained on.", count)
    trained = train.subset([n for n, each in enumerate(found) if each not in held])
    return Splits(trained, given, HeldOut(held, key))


def _kept_before(train: TaskTable, found: list[int], before: set[int]) -> dict[int, int]:
    """Those tasks' places, by their keys now. A key changes as its question gains other answers."""
    kept = {each: place for place, each in enumerate(found) if each in before}
    if missing := before - kept.keys():
        for place, row in enumerate(train):
            if missing & {_question_key(row), _question_key(row, False), identity(_columns(row))}:
                kept[found[place]] = place
    return kept


def _task_key(*tables: TaskTable) -> Callable[[TaskRow], int]:
    """A question with several answers is only an instruction, and other columns hold its task."""
    prompts = Counter(_prompt_hash(row) for table in tables for row in table.distinct())
    ignored = _side_columns(*tables) if len(tables) > 1 else set()
    spellings = defaultdict[int, set[str]](set)
    for row in (r for table in tables for r in table.distinct() if prompts[_prompt_hash(r)] > 1):
        spellings[_question_key(row, False)].add(str(_columns(row).get("answer")))
    answers = {asked: len({*map(_meaning, of)}) for asked, of in spellings.items() if len(of) > 1}

    def key(row: TaskRow) -> int:
        if prompts[_prompt_hash(row)] < 2 or (asked := _question_key(row, False)) not in answers:
            return _question_key(row)
        if answers[asked] == 1:
            return asked
        return identity({name: of for name, of in _columns(row).items() if name not in ignored})

    return key


def _meaning(answer: str) -> str:
    """Equal for the usual spellings of one answer, such as 0.5 and $\\frac{1}{2}$."""
    text = _MARKUP.sub("", _FRACTION.sub(r"\1/\2", answer.casefold())).rstrip(".")
    numerator, _, denominator = text.partition("/")
    try:
        return str(float(numerator) / float(denominator or 1))
    except (ValueError, ZeroDivisionError):
        return text


def _side_columns(*tables: TaskTable) -> set[str]:
    """What only one of two files has cannot hold the task, and must not hide a copy of it."""
    first, second = ({name for row in table.distinct() for name in row} for table in tables)
    return {*map(plain_name, first)} ^ {*map(plain_name, second)} | {"data_source"}


def _prompt_hash(row: TaskRow) -> int:
    """Much cheaper than a key, and most prompts occur once."""
    return hash(str(row.get("prompt")))


def _question_key(row: TaskRow, with_answer: bool = True) -> int:
    """Equal for one question in any file, whatever its other columns."""
    named, wanted = _columns(row), (*QUESTION_COLUMNS, *["answer"] * with_answer)
    if {"prompt", "answer"} <= named.keys():
        named = {name: named[name] for name in wanted if name in named}
    return identity(named)


def _columns(row: TaskRow) -> TaskRow:
    """As any format would give them. In a CSV, 4 is "4"."""
    named = {plain_name(name): value for name, value in row.items() if value not in (None, "")}
    return {k: v if isinstance(v, list | dict) else str(v) for k, v in named.items()}
