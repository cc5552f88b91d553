"""A run's task rows: read, given the usual column names, and checked for duplicates."""

import ast
import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_jsonable_python

from agentrl.config.playing import TasksConfig
from agentrl.digests import digest_of
from agentrl.env.tasks.formats import open_tasks, unnamed_test_files
from agentrl.env.tasks.tables import PROMPT_COLUMNS, plain_name
from agentrl.episode import Split
from agentrl.errors import InputError, suggest
from agentrl.parquet import BATCH_BYTES
from agentrl.seeds import derive_seed
from agentrl.textfiles import MAX_ROW_CHARACTERS, MAX_ROW_NESTING, TOO_DEEP, TOO_LONG, valid_unicode

TaskRow = dict[str, Any]

_log = logging.getLogger(__name__)

# Where public data sets keep each, by preference.
_KNOWN_COLUMNS = {
    "prompt": PROMPT_COLUMNS,
    "answer": ("answer", "reward_model.ground_truth", "gold_answer"),
    "data_source": ("data_source",),
}
_GSM8K_ENDING = re.compile(r"\n#### ([-$]*[\d.]\S*|[A-J])\s*\Z")
_INDEX = re.compile(r"(\w+_)?(index|idx)|(unique_|u|uu)?id|split|unnamed:_0|")
_PICTURE = re.compile(r"\.(png|jpe?g|gif|webp|bmp)\Z", re.IGNORECASE)
_IMAGE_PART = re.compile(r"'type': 'image(_url)?'")
_ABSENT = object()
_WRITER = b"agentrl.tasks"


class TaskTable:
    """Rows kept as JSON, and equal ones only once: DAPO's file repeats each row 100 times."""

    def __init__(self) -> None:
        self._rows: list[str] = []
        self.sources: list[str] = []
        """Each row's `data_source`, or else its file's name."""
        self.files: list[str] = []
        self.objections: list[str] = []
        """What keeps a new run from starting on these rows."""

    def append(self, row: TaskRow, file: str) -> None:
        if "\\ud" in (text := json.dumps(row, default=_jsonable)):  # maybe half of a pair
            whole = valid_unicode(json.dumps(json.loads(text), ensure_ascii=False))
            text = json.dumps(json.loads(whole))
        self._rows.append(sys.intern(text))
        self.sources.append(sys.intern(valid_unicode(str(row.get("data_source") or file))))

    @cached_property
    def digest(self) -> str:
        known = {text: digest_of([text]) for text in set(self._rows)}
        return digest_of(known[text] for text in self._rows)

    def indexed(self) -> tuple[list[TaskRow], list[int]]:
        """The distinct rows, and which of them each row is."""
        places: dict[str, int] = {}
        indices = [places.setdefault(text, len(places)) for text in self._rows]
        return list(map(json.loads, places)), indices

    def subset(self, places: Sequence[int]) -> "TaskTable":
        part = TaskTable()
        part._rows = [self._rows[n] for n in places]
        part.sources = [self.sources[n] for n in places]
        return part

    def keys(self, key: Callable[[TaskRow], int]) -> list[int]:
        """Each row's, computed once for equal rows."""
        known = {text: key(json.loads(text)) for text in set(self._rows)}
        return [known[text] for text in self._rows]

    def distinct(self) -> Iterator[TaskRow]:
        return map(json.loads, dict.fromkeys(self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> TaskRow:
        row: TaskRow = json.loads(self._rows[index])
        return row

    def __iter__(self) -> Iterator[TaskRow]:
        return map(json.loads, self._rows)


def read_tasks(config: TasksConfig, split: Split, first_order: bool = False) -> TaskTable | None:
    """`first_order` gives the rows that a run folder without `task_order` counts its tasks in."""
    places = config.train if split == "train" else config.eval
    if places is None:
        return None
    table, known = TaskTable(), [*chain(*_KNOWN_COLUMNS.values()), *config.columns.values()]
    part, objections = "train" if split == "train" else "test", table.objections
    files = [
        file
        for place in ([places] if isinstance(places, str) else places)
        for file in open_tasks(place, part, known, objections.append)
    ]
    if split == "train" and config.eval is None and not objections:
        objections += unnamed_test_files(places, [name for name, _ in files])
    names = Counter(Path(name).name for name in dict(files))
    for name, rows in files:
        number, file = 0, Path(name).name if names[Path(name).name] == 1 else name
        for number, stored in rows:
            place = f"{name}, row {number}"
            table.append(checked_row(stored, config.columns, place, objections), file)
        if not number:
            raise InputError(f"{name} is empty: it has no tasks.")
    firsts: dict[int, int] = {}
    for number, key in enumerate(table.keys(_first_identity if first_order else identity)):
        firsts.setdefault(key, number)
    if duplicates := len(table) - len(firsts):
        advice = "dropped" if config.drop_duplicates else "tasks.drop_duplicates=true drops them"
        _log.warning("tasks.%s: %d rows repeat an earlier task (%s).", split, duplicates, advice)
    if config.drop_duplicates:
        table = table.subset(list(firsts.values()))
        table.objections = objections
    table.files = [name for name, _ in files]
    return table


def checked_row(
    stored: TaskRow, columns: Mapping[str, str], place: str, objections: list[str] | None = None
) -> TaskRow:
    """With the usual column names. Without `objections` to add to, an unusable row is refused."""
    if problem := _past_a_limit(stored):
        raise InputError(f"{place}: {problem}.")
    row = _with_usual_names(stored, columns, place)
    if not objections and (problem := _unusable(row)):
        if objections is None:
            raise InputError(f"{place}: {problem}.")
        objections.append(f"{place}: {problem}.")
    return row


def _first_identity(row: TaskRow) -> int:
    is_question = "prompt" in row and "answer" in row
    return derive_seed(repr((row["prompt"], row["answer"]))) if is_question else identity(row)


def identity(row: TaskRow) -> int:
    """Copies of a question often differ in an index. In other rows, that may be all the task."""

    def unindexed(columns: TaskRow) -> TaskRow:
        return {k: v for k, v in columns.items() if not _INDEX.fullmatch(plain_name(k))}

    if "prompt" in row and "answer" in row:
        row = unindexed(row)
        if isinstance(row.get("extra_info"), dict):  # verl's place for it
            row["extra_info"] = unindexed(row["extra_info"])
    return derive_seed(json.dumps(row, sort_keys=True, default=_jsonable))


def write_tasks(table: TaskTable, path: Path) -> None:
    rows, indices = table.indexed()
    try:
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        distinct = pa.table(columns, metadata={_WRITER: "1"})
        size = max(1, BATCH_BYTES * len(rows) // max(distinct.nbytes, 1))
        with pq.ParquetWriter(path, distinct.schema) as file:
            for start in range(0, len(indices), size):
                file.write_table(distinct.take(indices[start : start + size]))
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"Parquet needs one type in each column: {error}") from error


def was_written_as_tasks(path: Path) -> bool:
    with suppress(pa.ArrowException, OSError):
        return _WRITER in (pq.read_schema(path).metadata or {})
    return False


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


def _with_usual_names(row: TaskRow, columns: Mapping[str, str], place: str) -> TaskRow:
    """The row's own columns stay, except that GSM8K's worked answer moves to `solution`."""
    added = {name: column_of(row, column, place) for name, column in columns.items()}
    for name, candidates in _KNOWN_COLUMNS.items():
        if name not in added and row.get(name) is None:
            found = (_column(row, candidate) for candidate in candidates)
            if (value := next((v for v in found if v not in (_ABSENT, None)), None)) is not None:
                added[name] = value
    prompt = added.get("prompt", row.get("prompt"))
    if isinstance(prompt, str) and (messages := _as_messages(prompt)):
        added["prompt"] = messages
    answer = added.get("answer", row.get("answer"))
    if isinstance(answer, str) and (last_line := _GSM8K_ENDING.search(answer)):
        added["answer"] = last_line[1]
        added["solution"] = row.get("solution", answer)
        if answer == row.get("answer") and row.get("raw_answer") is None:
            added["raw_answer"] = answer  # for code that was written for the file as it is
    return row | added


def column_of(row: TaskRow, dotted: str, place: str) -> Any:
    if (value := _column(row, dotted)) is _ABSENT:
        raise InputError(f"{place}: no column '{dotted}'. {suggest(dotted, row)}")
    return value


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


def _unusable(row: TaskRow) -> str | None:
    prompt = row.get("prompt")
    image = row.get("image")  # which may also name a container
    is_picture = isinstance(image, dict | bytes) or _PICTURE.search(str(image))
    has_parts = isinstance(prompt, list) and _IMAGE_PART.search(str(prompt))
    if row.get("images") or is_picture or has_parts or (image and "<image>" in str(prompt)):
        return "images are not supported"
    match prompt:
        case [*_, {"role": "assistant"}]:
            return "the prompt ends with an assistant's message, which a reply cannot continue"
    return None


def _as_messages(prompt: str) -> list[Any] | None:
    """A CSV cell, for one, can hold them only as text: as JSON, or from pandas as Python."""
    for parse in (json.loads, ast.literal_eval) if re.match(r"\s*\[\s*\{", prompt) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(prompt)
            if all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in value):
                return list(value)
    return None


def _jsonable(value: object) -> Any:
    return to_jsonable_python(value, bytes_mode="base64")
