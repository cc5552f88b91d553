"""Which task comes when. The n-th task depends on n and the run's seed alone."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from agentrl.env.task_files import TaskRow, TaskTable
from agentrl.episode import Split
from agentrl.seeds import derive_seed


@dataclass(frozen=True)
class Task:
    split: Split
    number: int
    seed: int
    row: TaskRow | None
    source: str | None = None


class TaskStream:
    """Training tasks: the rows in a new order each epoch, or just seeds."""

    def __init__(self, rows: TaskTable | None, seed: int, epochs: int | None) -> None:
        self._rows = rows
        self._seed = seed
        self.limit = len(rows) * epochs if rows and epochs else None
        self.taken = 0

    @property
    def exhausted(self) -> bool:
        return self.limit is not None and self.taken >= self.limit

    def take(self, count: int) -> list[Task]:
        """The next tasks; fewer when the last epoch ends."""
        tasks = self.peek(count)
        self.taken += len(tasks)
        return tasks

    def peek(self, count: int) -> list[Task]:
        stop = self.taken + count if self.limit is None else min(self.taken + count, self.limit)
        return [
            _task("train", number, self._seed, self._rows, self._index(number))
            for number in range(self.taken, stop)
        ]

    def _index(self, number: int) -> int:
        if self._rows is None:
            return number
        epoch, place = divmod(number, len(self._rows))
        return int(_order(len(self._rows), self._seed, epoch)[place])


def evaluation_tasks(rows: TaskTable | None, seed: int, count: int) -> list[Task]:
    """The same tasks on every call, so that two evaluations compare like with like."""
    count = count if rows is None else min(count, len(rows))
    return [_task("eval", number, seed, rows, number) for number in range(count)]


def _task(split: Split, number: int, run_seed: int, rows: TaskTable | None, index: int) -> Task:
    seed = derive_seed(run_seed, split, number, bits=31)  # which every generator accepts
    if rows is None:
        return Task(split, number, seed, None)
    return Task(split, number, seed, rows[index], rows.sources[index])


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(size)
