"""Keeping evaluation tasks apart from training tasks."""

import logging
from collections import Counter
from collections.abc import Callable, Container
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
_log = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: TaskTable | None
    eval: TaskTable | None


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
        return Splits(train, given)
    ignored = () if given is None else _side_columns(train, given)
    found = train.keys(key := _task_key(train, given, ignored=ignored))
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
    return Splits(train.subset([n for n, each in enumerate(found) if each not in held]), given)


def held_keys(splits: Splits) -> set[int]:
    """Of the evaluation rows, for `is_held_out`, and for a later start's `before`."""
    return set(splits.eval.keys(_task_key(*splits)) if splits.eval else ())


def is_held_out(row: TaskRow, held: set[int]) -> bool:
    return _question_key(row) in held or identity(_columns(row)) in held


def _task_key(*tables: TaskTable | None, ignored: Container[str] = ()) -> Callable[[TaskRow], int]:
    """A question with several answers is only an instruction, and other columns hold its task."""
    given = list(filter(None, tables))
    prompts = Counter(_prompt_hash(row) for table in given for row in table.distinct())
    rows = (row for table in given for row in table.distinct() if prompts[_prompt_hash(row)] > 1)
    answers = Counter({_question_key(row): _question_key(row, False) for row in rows}.values())

    def key(row: TaskRow) -> int:
        is_instruction = prompts[_prompt_hash(row)] > 1 and answers[_question_key(row, False)] > 1
        if not is_instruction:
            return _question_key(row)
        return identity({name: of for name, of in _columns(row).items() if name not in ignored})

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
