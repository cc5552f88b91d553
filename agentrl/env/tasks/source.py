"""Which task comes when. Without a curriculum, the n-th depends on n and the run's seed alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from agentrl.env.tasks.files import TaskRow, TaskTable
from agentrl.episode import Group, Split
from agentrl.seeds import derive_seed


@dataclass(frozen=True)
class Task:
    split: Split
    number: int
    seed: int
    row: TaskRow | None
    source: str | None = None
    member: str | None = None
    """Its environment's name in a mix."""


class TaskSource(Protocol):
    """Where training tasks come from. Each has a number of its own, which decides its seeds."""

    limit: int | None
    """How many it gives in all, if they ever run out."""

    @property
    def remaining(self) -> int | None: ...

    def take(self, count: int) -> list[Task]: ...

    def peek(self, count: int) -> list[Task]:
        """What `take` would give. With staleness, these are played ahead."""

    def observe(self, groups: Sequence[Group], ahead: int) -> None:
        """Told of all that a step played, before its state is saved.

        The next `ahead` tasks may be in play already, and must stay what they are.
        """

    def state(self) -> dict[str, Any]:
        """As JSON data, for a checkpoint."""

    def restore(self, state: Mapping[str, Any]) -> None:
        """An empty state is the start."""


class TaskStream:
    """Training tasks: the rows in a new order each epoch, or just seeds."""

    def __init__(self, rows: TaskTable | None, seed: int, epochs: int | None) -> None:
        self._rows = rows
        self._seed = seed
        self._epochs = epochs
        self.restore({})

    @property
    def remaining(self) -> int | None:
        return None if self.limit is None else self.limit - self.taken

    def observe(self, groups: Sequence[Group], ahead: int) -> None:
        pass

    def state(self) -> dict[str, Any]:
        if self._rows is None:
            return {"taken": self.taken}
        order = {"rows": len(self._rows), "order": self._order_digest}
        return {"taken": self.taken, "place": self.taken + self._shift, **order}

    def restore(self, state: Mapping[str, Any]) -> None:
        """With other rows or another seed than it had, the epoch under way begins again."""
        self.taken: int = state.get("taken", 0)
        place, rows = state.get("place", self.taken), self._rows
        if rows and state.get("order", self._order_digest) != self._order_digest:
            place = place // state["rows"] * len(rows)
        self._shift: int = place - self.taken
        self.limit = len(rows) * self._epochs - self._shift if rows and self._epochs else None
        self._order: tuple[int, NDArray[np.int64]] | None = None  # of one epoch

    @property
    def _order_digest(self) -> str:
        return f"{self._rows and self._rows.digest}-{self._seed}"

    def take(self, count: int) -> list[Task]:
        """The next tasks; fewer when the last epoch ends."""
        tasks = self.peek(count)
        self.taken += len(tasks)
        return tasks

    def peek(self, count: int) -> list[Task]:
        stop = self.taken + count if self.limit is None else min(self.taken + count, self.limit)
        return [self._task_at(number) for number in range(self.taken, stop)]

    def _task_at(self, number: int) -> Task:
        return _task("train", number, self._seed, self._rows, self._row_at(self._place(number)))

    def _place(self, number: int) -> int:
        """In the order of all epochs, one after another."""
        return number + self._shift

    def _row_at(self, place: int) -> int:
        if self._rows is None:
            return place
        epoch, place = divmod(place, len(self._rows))
        if self._order is None or self._order[0] != epoch:
            rng = np.random.default_rng(derive_seed(self._seed, "epoch", epoch))
            self._order = epoch, rng.permutation(len(self._rows))
        return int(self._order[1][place])


class MixedStream(TaskStream):
    """Several streams, evenly interleaved: a stream's k-th task is due at (k + 1/2) / weight."""

    def __init__(self, streams: Mapping[str, TaskStream], weights: Mapping[str, float]) -> None:
        self._streams = streams
        # Exact, so that no rounding can repeat a task or pass one over.
        exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
        self._shares = {name: weight / sum(exact.values()) for name, weight in exact.items()}
        super().__init__(None, 0, None)

    def observe(self, groups: Sequence[Group], ahead: int) -> None:
        now, then = (self._given_before(self.taken + more)[0] for more in (0, ahead))
        for name, stream in self._streams.items():
            stream.taken = now[name]
            stream.observe([g for g in groups if g[0].member == name], then[name] - now[name])

    def state(self) -> dict[str, Any]:
        for name, count in self._given_before(self.taken)[0].items():
            self._streams[name].taken = count
        return super().state() | {"mix": {name: s.state() for name, s in self._streams.items()}}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        for name, count in self._given_before(self.taken)[0].items():
            own = state["mix"].get(name, {"place": 0}) if "mix" in state else {}
            self._streams[name].restore(own | {"taken": count})

    def _task_at(self, number: int) -> Task:
        given, name = self._given_before(number)
        return replace(self._streams[name]._task_at(given[name]), number=number, member=name)

    def _given_before(self, number: int) -> tuple[dict[str, int], str]:
        """How many tasks each stream has given, and whose turn it is."""
        # Count what is due by a time that is surely too early, then go on task by task.
        early, half = max(0, number - len(self._shares)), Fraction(1, 2)
        given = {name: math.floor(early * share + half) for name, share in self._shares.items()}
        while True:
            name = min(given, key=lambda name: (given[name] + half) / self._shares[name])
            if sum(given.values()) == number:
                return given, name
            given[name] += 1


def evaluation_tasks(rows: TaskTable | None, count: int) -> list[Task]:
    """The same in every run: one from each of `count` equal stretches of the rows."""
    size = count if rows is None else len(rows)
    ends = [size * number // min(count, size) for number in range(1, min(count, size) + 1)]
    return [
        _task("eval", number, 0, rows, start + derive_seed(number) % (stop - start))
        for number, (start, stop) in enumerate(pairwise([0, *ends]))
    ]


def first_evaluation_tasks(rows: TaskTable | None, seed: int, count: int) -> list[Task]:
    """Those that a run folder without `task_order` began with."""
    count = count if rows is None else min(count, len(rows))
    return [_task("eval", number, seed, rows, number) for number in range(count)]


def task_seed(run_seed: int, split: Split, number: int) -> int:
    return derive_seed(run_seed, split, number, bits=31)  # which every generator accepts


def _task(split: Split, number: int, run_seed: int, rows: TaskTable | None, index: int) -> Task:
    seed = task_seed(run_seed, split, number)
    if rows is None:
        return Task(split, number, seed, None)
    return Task(split, number, seed, rows[index], rows.sources[index])
