"""Keeping evaluation tasks apart from training tasks."""

import logging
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
    found = train.keys(question_key)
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
        held = set(given.keys(question_key))
        if count := sum(each in held for each in found):
            _log.warning("%d rows of tasks.train are in tasks.eval, and are not trained on.", count)
    return Splits(train.subset([n for n, each in enumerate(found) if each not in held]), given)


def question_key(row: TaskRow) -> int:
    """Equal for one question in any file, whatever its other columns. In a CSV, 4 is "4"."""
    named = {plain_name(name): value for name, value in row.items() if value not in (None, "")}
    if {"prompt", "answer"} <= named.keys():
        named = {name: named[name] for name in (*QUESTION_COLUMNS, "answer") if name in named}
    return identity({k: v if isinstance(v, list | dict) else str(v) for k, v in named.items()})
