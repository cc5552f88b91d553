"""Finding task files, and reading their rows without changing a value."""

import csv
import glob
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from agentrl.errors import AbsentError, InputError, describe
from agentrl.textfiles import read_json_lines, read_text

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each row, with its line or its number."""

_DATA_SET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[\w.-]+))?(@(?P<split>[\w.-]+))?")
_ROWS_PER_BATCH = 4096
_MAX_CELL_CHARACTERS = 2**30


def open_tasks(place: str, default_split: str) -> Iterator[tuple[str, Rows]]:
    """The name and the rows of each file in a file, a folder, a glob or a Hugging Face data set."""
    path = Path(place).expanduser()
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = [file for file in path.rglob("*") if _is_task_file(file, path)]
        names = " ".join(str(file.relative_to(path)).lower() for file in files)
        if all(
            re.search(rf"(?<![a-z])({split})(?![a-z])", names)
            for split in ("train", "test|validation")
        ):
            raise InputError(
                f"{place} holds training and test files. Name the ones you mean, or use a glob."
            )
    elif glob.has_magic(place):
        files = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    elif path.suffix.lower() not in _READERS and (data_set := _DATA_SET.fullmatch(place)):
        yield place, _data_set(data_set, default_split)
        return
    else:
        raise AbsentError(f"Cannot read {place}: there is no such file or folder.")
    if not files:
        raise InputError(f"{place} has no task files ({', '.join(_READERS)}).")
    for file in sorted(files):
        if file.suffix.lower() not in _READERS:
            raise InputError(f"{file}: a task file ends in one of {', '.join(_READERS)}.")
        yield str(file), _READERS[file.suffix.lower()](file)


def _is_task_file(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return file.suffix.lower() in _READERS and not hidden


def _parquet(path: Path) -> Rows:
    try:
        batches = pq.ParquetFile(path, pre_buffer=False).iter_batches(_ROWS_PER_BATCH)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from error


def _json(path: Path) -> Rows:
    """Not through Arrow, which would force one type on each column."""
    try:
        value = json.loads(read_text(path))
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


def _table(path: Path) -> Rows:
    """Every cell stays text, so that 007 stays 007. The csv module, unlike Arrow, knows lines."""
    text = read_text(path)
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    if hint := re.match(r"sep=(.)\n", text):  # Excel's
        delimiter, text = hint[1], text[hint.end() - 1 :]
    else:
        delimiter = max(",;\t|", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            place = f"{path}, line {reader.line_num}"
            if not any(cell.strip() for cell in cells):
                continue
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise InputError(
                    f'{place}: a cell that starts with " runs into this row. Quote it.'
                )
            if not header:
                header = _header(cells, place)
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells, but the header has {len(header)} "
                    f"({', '.join(header)[:80]}). The header must be the first line."
                )
            else:
                yield reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check the quotes.") from error


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if len(set(names)) < len(names):
        raise InputError(f"{place}: two columns have the same name.")
    return names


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
    ".csv": _table,
    ".tsv": _table,
}
