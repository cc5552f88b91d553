"""A few numbers for each of a run's episodes, in one table, to filter without reading the turns."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field, FiniteFloat

from agentrl.episode import Ending, Split
from agentrl.errors import InputError
from agentrl.store.episode_files import episode_files, read_table

PAGE_SIZE = 100

_COLUMNS = ["step", "split", "group", "index", "source", "ending", "error", "success", "reward"]
_ORDERS = {
    "newest": [("step", "descending")],
    "oldest": [("step", "ascending")],
    "best": [("reward", "descending")],
    "worst": [("reward", "ascending")],
}

Stamp = tuple[int, int, int]
Step = Annotated[int, Field(ge=0, lt=2**31)]


class Filter(BaseModel):
    split: Split | None = None
    first_step: Step | None = None
    last_step: Step | None = None
    outcome: Literal["won", "lost", "failed"] | None = None
    ending: Ending | None = None
    min_reward: FiniteFloat | None = None
    max_reward: FiniteFloat | None = None
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    page: Annotated[int, Field(ge=1, lt=2**31)] = 1


class Found(NamedTuple):
    rows: list[dict[str, Any]]
    matching: int
    total: int
    problems: list[str]


def stamp(path: Path) -> Stamp | None:
    """Changes when a file is written or replaced, or a folder gains or loses a file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class EpisodeIndex:
    """Reads each file once, and again if a resumed run has replaced it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[tuple[Path, Stamp | None], pa.Table | str] = {}
        self._table: pa.Table | None = None

    def find(self, wanted: Filter) -> Found:
        self._refresh()
        problems = [each for each in self._files.values() if isinstance(each, str)]
        if self._table is None:
            return Found([], 0, 0, problems)
        table = self._table
        for column, holds, value in (
            ("split", pc.equal, wanted.split),
            ("step", pc.greater_equal, wanted.first_step),
            ("step", pc.less_equal, wanted.last_step),
            ("outcome", pc.equal, wanted.outcome),
            ("ending", pc.equal, wanted.ending),
            ("reward", pc.greater_equal, wanted.min_reward),
            ("reward", pc.less_equal, wanted.max_reward),
        ):
            if value is not None:
                table = table.filter(holds(table[column], value))
        start = (wanted.page - 1) * PAGE_SIZE
        order = pc.sort_indices(table, _ORDERS[wanted.order])  # stable, so groups stay together
        rows = table.take(order[start : start + PAGE_SIZE]).to_pylist()
        return Found(rows, len(table), len(self._table), problems)

    def _refresh(self) -> None:
        keys = [(path, stamp(path)) for _, path in episode_files(self._folder)]
        if keys != list(self._files):
            self._files = {
                key: self._files[key] if key in self._files else _summaries(key[0]) for key in keys
            }
            tables = [
                each for each in self._files.values() if not isinstance(each, str) and len(each)
            ]
            self._table = pa.concat_tables(tables).combine_chunks() if tables else None


def _summaries(path: Path) -> pa.Table | str:
    """Or else why the file cannot be read: one damaged file must not hide the others."""
    try:
        table = read_table(path, [*_COLUMNS, "turns.list.element.reward"])
    except InputError as error:
        return str(error)
    failed = pc.is_in(table["ending"], pa.array([each.value for each in Ending if each.failed]))
    outcome = pc.if_else(failed, "failed", pc.if_else(table["success"], "won", "lost"))
    turns = pc.list_value_length(table["turns"])
    return table.select(_COLUMNS).append_column("turns", turns).append_column("outcome", outcome)
