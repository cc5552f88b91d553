"""Keeping evaluation tasks apart from training tasks."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Iterator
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
_MOST_SPELLINGS = 3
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
        held = set(sorted(places, key=derive_seed)[: min(_MOST_HELD_OUT, len(places) // _ONE_IN)])
        if before is not None and (not before or places.keys() & before):
            held = places.keys() & before
        if held:
            _log.warning("%d tasks of tasks.train are kept for evaluation alone.", len(held))
        else:
            _log.warning("tasks.train is too small to spare tasks for evaluation. Set tasks.eval.")
        given = train.subset(sorted(places[each] for each in held))
    else:
        held = set(given.keys(key))
        if count := sum(each in held for each in found):
            _log.warning("%d rows of tasks.train are in tasks.eval, and are not trained on.", count)
    trained = train.subset([n for n, each in enumerate(found) if each not in held])
    return Splits(trained, given, HeldOut(held, key))


def _task_key(*tables: TaskTable) -> Callable[[TaskRow], int]:
    """A question with several answers is only an instruction, and other columns hold its task."""
    prompts = Counter(_prompt_hash(row) for table in tables for row in table.distinct())
    ignored: Container[str] = _side_columns(*tables) if len(tables) > 1 else ()

    def repeated() -> Iterator[TaskRow]:
        return (r for table in tables for r in table.distinct() if prompts[_prompt_hash(r)] > 1)

    def whole(row: TaskRow, **blanks: str) -> int:
        return identity({k: v for k, v in _columns(row).items() if k not in ignored} | blanks)

    def unanswered(row: TaskRow) -> int:
        return whole(row, answer="", solution="", data_source="")

    answers = Counter({_question_key(r): _question_key(r, False) for r in repeated()}.values())
    # With many answers, or with no other question, the answer may be the task: a word to guess.
    spelt = {asked for asked, count in answers.items() if 1 < count <= _MOST_SPELLINGS}
    one_spelling = dict[int, int]()
    for row in repeated() if spelt and len(prompts) > 1 else ():
        if _question_key(row, False) in spelt:
            task, own = unanswered(row), whole(row)
            one_spelling[task] = min(own, one_spelling.get(task, own))

    def key(row: TaskRow) -> int:
        if prompts[_prompt_hash(row)] > 1 and answers[_question_key(row, False)] > 1:
            return one_spelling.get(unanswered(row), whole(row))
        return _question_key(row)

    return key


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
