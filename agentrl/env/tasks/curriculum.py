"""Passing over the rows whose recent groups were flat: all succeeded, or none did."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from agentrl.config.playing import CurriculumConfig
from agentrl.env.tasks.files import TaskRow, TaskTable, identity
from agentrl.env.tasks.source import TaskStream
from agentrl.episode import Episode, Group, by_role, played
from agentrl.seeds import derive_seed

_BITS = 32


class Curriculum(TaskStream):
    """Goes through the rows in the plain stream's order, and takes each by its chance.

    Chances change only between steps, and then only for tasks past those that may be in play.
    So how far a run has peeked, which depends on its engine, never decides a task.
    """

    def __init__(
        self, rows: TaskTable, seed: int, epochs: int | None, config: CurriculumConfig
    ) -> None:
        self._table, self._config = rows, config
        super().__init__(rows, seed, epochs)

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        own = state.get("curriculum", {})
        self._chances: dict[str, float] = own.get("chances", {})
        """Those below 1. A row is known by its content, so its copies share one."""
        has_places = own and state["order"] == self._order_digest
        self._first = self.taken - 1
        self._places: list[int] = (
            list(own["places"]) if has_places else [super()._place(self._first)]
        )
        """Where the tasks stand in the plain order, from the number `_first` on."""
        self._settled: int = self._first + len(self._places)

    def observe(self, groups: Sequence[Group], ahead: int) -> None:
        self._settled = max(self._settled, self.taken + ahead)
        self._places, self._first = self._settled_places(), self.taken - 1
        chances, memory = dict(self._chances), self._config.memory  # earlier states keep theirs
        for group in groups:
            compared = [peers for peers in by_role(played([group])) if len(peers) > 1]
            if compared and (row := compared[0][0].task) is not None:
                before, is_mixed = chances.pop(key := _key(row), 1.0), any(map(_is_mixed, compared))
                if (chance := round(memory * before + (1 - memory) * is_mixed, 3)) < 1:
                    chances[key] = chance
        self._chances = chances

    def state(self) -> dict[str, Any]:
        own = {"places": self._settled_places(), "chances": self._chances}
        return super().state() | {"curriculum": own}

    def _settled_places(self) -> list[int]:
        """Of the last task taken, and of those after it that can no longer change."""
        return list(map(self._place, range(self.taken - 1, max(self.taken, self._settled))))

    def _place(self, number: int) -> int:
        while len(self._places) <= number - self._first:
            self._places.append(next(filter(self._is_taken, count(self._places[-1] + 1))))
        return self._places[number - self._first]

    def _is_taken(self, place: int) -> bool:
        chance = self._chances.get(_key(self._table[self._row_at(place)]), 1.0)
        drawn = derive_seed(self._seed, "curriculum", place, bits=_BITS) / 2.0**_BITS
        return drawn < max(chance, self._config.floor)


def _key(row: TaskRow) -> str:
    return f"{identity(row):x}"


def _is_mixed(episodes: list[Episode]) -> bool:
    """Unlike `finds_flat`, it asks whether the row is too easy or too hard, under any estimator."""
    if any(episode.success is not None for episode in episodes):
        return len({bool(episode.success) for episode in episodes}) > 1
    return len({round(episode.reward, 6) for episode in episodes}) > 1
