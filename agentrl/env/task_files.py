"""A run's task rows: read, given the usual column names, and checked for duplicates."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_jsonable_python

from agentrl.config.playing import TasksConfig
from agentrl.env.task_formats import open_tasks
from agentrl.env.task_tables import plain_name
from agentrl.episode import Split
from agentrl.errors import InputError, suggest
from agentrl.textfiles import MAX_ROW_CHARACTERS, MAX_ROW_NESTING, TOO_DEEP, TOO_LONG

TaskRow = dict[str, Any]

_log = logging.getLogger(__name__)

# Where public data sets keep each, by preference.
_KNOWN_COLUMNS = {
    "prompt": ("prompt", "question", "problem", "origin_prompt"),
    "answer": ("answer", "reward_model.ground_truth", "gold_answer"),
    "data_source": ("data_source",),
}
_GSM8K_ENDING = re.compile(r"\n#### (\S+)\s*\Z")
_ABSENT = object()


class TaskTable:
    """Rows kept as JSON, and equal ones only once: DAPO's file repeats each row 100 times."""

    def __init__(self) -> None:
        self._rows: list[str] = []
        self.sources: list[str] = []
        """Each row's `data_source`, or else its file's name."""

    def append(self, row: TaskRow, file: str) -> None:
        self._rows.append(sys.intern(json.dumps(row, default=_jsonable)))
        self.sources.append(sys.intern(str(row.get("data_source") or file)))

    def distinct(self) -> Iterator[TaskRow]:
        return map(json.loads, dict.fromkeys(self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> TaskRow:
        row: TaskRow = json.loads(self._rows[index])
        return row

    def __iter__(self) -> Iterator[TaskRow]:
        return map(json.loads, self._rows)


def read_tasks(config: TasksConfig, split: Split) -> TaskTable | None:
    places = config.train if split == "train" else config.eval
    if places is None:
        return None
    table, seen, duplicates = TaskTable(), set(), 0
    known = [*chain(*_KNOWN_COLUMNS.values()), *config.columns.values()]
    for place in [places] if isinstance(places, str) else places:
        for name, rows in open_tasks(place, "train" if split == "train" else "test", known):
            number, file = 0, Path(name).name
            for number, stored in rows:
                if problem := _past_a_limit(stored):
                    raise InputError(f"{name}, row {number}: {problem}.")
                row = _with_usual_names(stored, config.columns, name, number)
                if repeated := (key := _identity(row)) in seen:
                    duplicates += 1
                seen.add(key)
                if not (repeated and config.drop_duplicates):
                    table.append(row, file)
            if not number:
                raise InputError(f"{name} is empty: it has no tasks.")
    if duplicates:
        advice = "dropped" if config.drop_duplicates else "tasks.drop_duplicates=true drops them"
        _log.warning("tasks.%s: %d rows repeat an earlier task (%s).", split, duplicates, advice)
    return table


def write_tasks(table: TaskTable, path: Path) -> None:
    rows = list(table)
    try:
        names = dict.fromkeys(name for row in rows for name in row)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"Parquet needs one type in each column: {error}") from error


def _past_a_limit(row: TaskRow) -> str | None:
    level: list[Any] = [row]
    size = 0
    for _ in range(MAX_ROW_NESTING + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, dict | list):
                below += value.values() if isinstance(value, dict) else value
        if (size := size + len(below)) > MAX_ROW_CHARACTERS:
            return TOO_LONG
        if not (level := below):
            return None
    return TOO_DEEP


def _with_usual_names(row: TaskRow, columns: Mapping[str, str], file: str, number: int) -> TaskRow:
    """The row's own columns stay, except that GSM8K's worked answer moves to `solution`."""
    added = {}
    for name, column in columns.items():
        if (value := _column(row, column)) is _ABSENT:
            raise InputError(f"{file}, row {number}: no column '{column}'. {suggest(column, row)}")
        added[name] = value
    for name, candidates in _KNOWN_COLUMNS.items():
        if name not in added and row.get(name) is None:
            found = (_column(row, candidate) for candidate in candidates)
            if (value := next((v for v in found if v not in (_ABSENT, None)), None)) is not None:
                added[name] = value
    answer = added.get("answer", row.get("answer"))
    if isinstance(answer, str) and (last_line := _GSM8K_ENDING.search(answer)):
        added["answer"] = last_line[1]
        added["solution"] = row.get("solution", answer)
    return row | added


def _column(row: TaskRow, dotted: str) -> Any:
    """A spreadsheet's `Question` is `question` too."""
    if dotted in row:
        return row[dotted]
    value: Any = row
    for part in plain_name(dotted).split("."):
        if not isinstance(value, dict):
            return _ABSENT
        value = next((v for k, v in value.items() if plain_name(k) == part), _ABSENT)
    return value


def _identity(row: TaskRow) -> int:
    """Copies of a task often differ in an index column, which this ignores where it can."""
    has_both = "prompt" in row and "answer" in row
    return hash(repr((row["prompt"], row["answer"]) if has_both else row))


def _jsonable(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64")
