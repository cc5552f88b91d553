"""Finding task files, and reading their rows without changing a value."""

import glob
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from agentrl.env.tasks.tables import read_table
from agentrl.errors import AbsentError, InputError, describe
from agentrl.objects import is_object_name, object_named
from agentrl.parquet import row_batches
from agentrl.textfiles import read_json_lines, read_text, strict_json

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each row, with its line or its number."""

_DATA_SET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[\w.-]+))?(@(?P<split>[\w.-]+))?")
_HELD_OUT = "test|val|valid|validation|dev|eval"
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".zip")


def open_tasks(
    place: str, default_split: str, known_columns: Collection[str], object_to: Callable[[str], None]
) -> Iterator[tuple[str, Rows]]:
    """The name and the rows of each file in a file, a folder, a glob or a Hugging Face data set."""
    if is_object_name(place):
        yield place, given_rows("tasks.train" if default_split == "train" else "tasks.eval", place)
        return
    path = Path(place).expanduser()
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = [file for file in path.rglob("*") if _is_task_file(file, path)]
        names = " ".join(str(file.relative_to(path)).lower() for file in files)
        if all(
            re.search(rf"(?<![a-z])({split})(?![a-z])", names) for split in ("train", _HELD_OUT)
        ):
            object_to(f"{place} holds training and test files. Name the ones you mean.")
        for file in path.rglob("*"):
            if _is_task_file(file.with_suffix(""), path) and file.suffix in _COMPRESSED:
                object_to(f"{file} is compressed, and would be left out. Unpack it, or move it.")
    elif glob.has_magic(place):
        files = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    elif path.suffix.lower() not in _SUFFIXES and (data_set := _DATA_SET.fullmatch(place)):
        yield place, _data_set(data_set, default_split)
        return
    else:
        raise AbsentError(f"Cannot read {place}: there is no such file or folder.")
    if not files:
        raise InputError(f"{place} has no task files ({', '.join(_SUFFIXES)}).")
    for file in sorted(files):
        if file.suffix.lower() not in _SUFFIXES:
            raise InputError(f"{file}: a task file ends in one of {', '.join(_SUFFIXES)}.")
        reader = _READERS.get(file.suffix.lower())
        yield str(file), reader(file) if reader else read_table(file, known_columns, object_to)


def unnamed_test_files(
    places: str | list[str], files: list[str], key: str = "tasks.train"
) -> list[str]:
    """Objections to those that a folder or a glob has brought in among training files."""
    pattern = rf"(?<![a-z])({_HELD_OUT}|hold_?out|held_?out)(set)?(?![a-z])"
    tests = [name for name in files if re.search(pattern, Path(name).stem.lower())]
    named = {str(Path(p).expanduser()) for p in ([places] if isinstance(places, str) else places)}
    return [
        f"{key} holds training and test files, such as {name}. Name the ones you mean."
        for name in tests
        if name not in named and len(tests) < len(files)
    ]


def given_rows(key: str, name: str) -> Rows:
    """Those that a recipe was given from Python."""
    return enumerate(cast(list[dict[str, Any]], object_named(key, name, is_code=False)), start=1)


def _is_task_file(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return file.suffix.lower() in _SUFFIXES and not hidden


def _parquet(path: Path) -> Rows:
    try:
        batches = row_batches(pq.ParquetFile(path, pre_buffer=False))
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from error


def _json(path: Path) -> Rows:
    """Not through Arrow, which would force one type on each column."""
    try:
        value = strict_json(read_text(path), str(path))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}, line {error.lineno}: {error.msg}.") from error
        yield from read_json_lines(path)  # as many .json files really are
        return
    if not isinstance(value, list):
        raise InputError(f"{path} must hold a list of objects, one for each task.")
    for number, row in enumerate(value, start=1):
        if not isinstance(row, dict):
            raise InputError(f"{path}, item {number}: expected a JSON object.")
        yield number, row


def _data_set(parts: re.Match[str], default_split: str) -> Rows:
    import datasets  # slow to import, and seldom needed

    try:
        rows = datasets.load_dataset(
            parts["name"], parts["config"], split=parts["split"] or default_split
        )
    except Exception as error:
        raise InputError(
            f"{parts[0]} is neither a file nor a data set that Hugging Face provided. A data set "
            f"is written as owner/name:config@split. {describe(error)}"
        ) from error
    return enumerate(rows, start=1)


_READERS = {
    ".parquet": _parquet,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": _json,
}
_SUFFIXES = (*_READERS, ".csv", ".tsv")
