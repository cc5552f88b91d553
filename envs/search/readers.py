"""Two ways to look records up: in the whole world, or only in what the tool has shown."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from .apps import Apps
from .world import Record, World


class Reader(Protocol):
    def find(self, app: str, field: str, values: Sequence[str]) -> list[Record]:
        """The app's records whose field is one of the values, or lists one."""


def _matching(records: Iterable[Record], field: str, values: Sequence[str]) -> list[Record]:
    return [record for record in records if set(record[field].split(", ")).intersection(values)]


class Omniscient:
    """Computes the answer, and notes which records that took."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.needed: set[str] = set()

    def find(self, app: str, field: str, values: Sequence[str]) -> list[Record]:
        records = _matching(self._world[app], field, values)
        self.needed.update(record["id"] for record in records)
        return records


class NotShownYetError(Exception):
    def __init__(self, searches: list[tuple[str, str, int]]) -> None:
        self.searches = searches


class FromShownPages:
    """The teacher's: it knows nothing that the model could not have read."""

    def __init__(self, apps: Apps) -> None:
        self._shown = apps.shown

    def find(self, app: str, field: str, values: Sequence[str]) -> list[Record]:
        searches = []
        for value in values:
            first = self._shown.get((app, value, 1))
            searches += [(app, value, n) for n in range(1, 1 + (first.pages if first else 1))]
        if missing := [search for search in searches if search not in self._shown]:
            raise NotShownYetError(missing)
        records = {r["id"]: r for search in searches for r in self._shown[search].records}
        return _matching(records.values(), field, values)
