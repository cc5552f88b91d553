"""Which task comes when. The n-th task depends on n and the run's seed alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentrl.episode import Split
from agentrl.seeds import derive_seed
from agentrl.textfiles import read_json_lines

TaskRow = dict[str, Any]


@dataclass(frozen=True)
class Task:
    split: Split
    number: int
    seed: int
    row: TaskRow | None


def read_tasks(path: str | None) -> list[TaskRow] | None:
    return None if path is None else [row for _, row in read_json_lines(path)]


class TaskStream:
    """Training tasks: the rows in a new order each epoch, or just seeds."""

    def __init__(self, rows: Sequence[TaskRow] | None, seed: int, epochs: int | None) -> None:
        self._rows = rows
        self._seed = seed
        self.limit = len(rows) * epochs if rows and epochs else None
        self.taken = 0

    @property
    def exhausted(self) -> bool:
        return self.limit is not None and self.taken >= self.limit

    def take(self, count: int) -> list[Task]:
        """The next tasks; fewer when the last epoch ends."""
        stop = self.taken + count if self.limit is None else min(self.taken + count, self.limit)
        numbers, self.taken = range(self.taken, stop), stop
        return [_task("train", number, self._seed, self._row(number)) for number in numbers]

    def _row(self, number: int) -> TaskRow | None:
        if self._rows is None:
            return None
        epoch, place = divmod(number, len(self._rows))
        return self._rows[int(_order(len(self._rows), self._seed, epoch)[place])]


def evaluation_tasks(rows: Sequence[TaskRow] | None, seed: int, count: int) -> list[Task]:
    """The same tasks on every call, so that two evaluations compare like with like."""
    return [_task("eval", n, seed, rows[n % len(rows)] if rows else None) for n in range(count)]


def _task(split: Split, number: int, run_seed: int, row: TaskRow | None) -> Task:
    # 31 bits, which every random number generator accepts.
    return Task(split, number, derive_seed(run_seed, split, number, bits=31), row)


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(size)
