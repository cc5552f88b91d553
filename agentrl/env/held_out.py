"""Keeping evaluation tasks apart from training tasks."""

import logging
from typing import NamedTuple

from agentrl.env.task_files import TaskTable, identity
from agentrl.seeds import derive_seed

_MOST_HELD_OUT, _ONE_IN = 64, 10
_log = logging.getLogger(__name__)


class Splits(NamedTuple):
    train: TaskTable | None
    eval: TaskTable | None


def held_apart(train: TaskTable | None, given: TaskTable | None, evaluates: bool) -> Splits:
    """Without `given` rows, a fixed sample of the training rows is kept for evaluation."""
    if train is None or (given is None and not evaluates):
        return Splits(train, given)
    if given is None:
        found = train.identities
        places = {each: place for place, each in enumerate(found)}
        held = set(sorted(places, key=derive_seed)[: min(_MOST_HELD_OUT, len(places) // _ONE_IN)])
        if held:
            _log.warning("%d tasks of tasks.train are kept for evaluation alone.", len(held))
        else:
            _log.warning("tasks.train is too small to spare tasks for evaluation. Set tasks.eval.")
        given = train.subset(sorted(places[each] for each in held))
    else:
        shared = _shared_columns(train, given)
        held, found = set(_identities(given, shared)), _identities(train, shared)
        if count := sum(each in held for each in found):
            _log.warning("%d rows of tasks.train are in tasks.eval, and are not trained on.", count)
    return Splits(train.subset([n for n, each in enumerate(found) if each not in held]), given)


def _shared_columns(*tables: TaskTable) -> set[str] | None:
    """Two files may hold one question beside other columns. None where rows are no questions."""
    shared = set.intersection(*(set(row) for table in tables for row in table.distinct()))
    return shared - {"data_source"} if {"prompt", "answer"} <= shared else None


def _identities(table: TaskTable, columns: set[str] | None) -> list[int]:
    if columns is None:
        return table.identities
    new = {}
    for own, place in {own: place for place, own in enumerate(table.identities)}.items():
        new[own] = identity({k: v for k, v in table[place].items() if k in columns})
    return [new[own] for own in table.identities]
