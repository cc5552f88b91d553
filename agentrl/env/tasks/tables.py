"""CSV and TSV task files, as spreadsheets save them."""

import csv
import io
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from agentrl.errors import InputError
from agentrl.textfiles import MAX_ROW_CHARACTERS, read_text

PROMPT_COLUMNS = ("prompt", "question", "problem", "origin_prompt")
_MAX_TITLE_LINES = 10
_log = logging.getLogger(__name__)


def plain_name(column: str) -> str:
    """A spreadsheet's `Gold Answer` is `gold_answer`."""
    return "_".join(column.lower().split())


def _refuse(problem: str) -> None:
    raise InputError(problem)


def read_table(
    file: str | os.PathLike[str],
    known_columns: Collection[str] = (),
    object_to: Callable[[str], None] = _refuse,
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield `(line number, row)` for each row of a CSV or TSV file. Every cell stays text.

    Title lines are skipped if the header below them has one of `known_columns`. If the header looks
    like data, `object_to` is called with a message, and by default raises InputError.
    """
    path, text, chosen = Path(file), read_text(file), None
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    if hint := re.match(r"sep=(.)\n", text):  # Excel's
        chosen, text = hint[1], text[hint.end() - 1 :]
    known = set(map(plain_name, known_columns))
    if titles := _title_lines(text, chosen, known, path):
        _log.warning("%s: the header is on line %d. What is above is left out.", path, titles + 1)
        text = "\n" * titles + text.split("\n", titles)[-1]
    first = text.lstrip().partition("\n")[0]
    delimiter = chosen or _delimiter(first, path)
    spaced = f"{delimiter} " in first  # otherwise a space is part of its cell
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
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
                if known.isdisjoint(map(plain_name, header)) and _looks_like_data(header):
                    object_to(f"{place} looks like a task. Add a header, such as prompt,answer.")
            elif len(header) > 1 and [cell.strip() for cell in cells[: len(header)]] == header:
                _log.warning("%s repeats the header, and is left out.", place)
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells, but the header has {len(header)} "
                    f"({', '.join(header)[:80]}). If that is a title, delete it. "
                    f"Put quotes around a cell that holds {delimiter!r}."
                )
            else:
                yield reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check the quotes.") from error


def _delimiter(line: str, path: Path) -> str:
    return max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=line.count)


def _title_lines(text: str, delimiter: str | None, known: set[str], path: Path) -> int:
    """Above the first line that names a known column, unless a real header may be among them."""
    widest = 0
    for number, line in enumerate(text.split("\n", _MAX_TITLE_LINES + 1)[:-1]):
        cells = next(csv.reader([line], delimiter=delimiter or _delimiter(line, path)), [])
        names = [plain_name(cell) for cell in cells if cell.strip()]
        if found := known.intersection(names):
            # Two names for the question, as in `problem,question`, make no header.
            has_two_roles = len(found) > 1 and not found <= set(PROMPT_COLUMNS)
            if not widest or len(names) > widest or has_two_roles or found == known:
                return number if widest else 0
            _log.warning(
                "%s, line %d: '%s' is taken as a cell. If it is a header, delete the lines above.",
                *(path, number + 1, min(found)),
            )
            break
        widest = max(widest, len(names))
    return 0


def _looks_like_data(cells: list[str]) -> bool:
    has_sentence = any(
        re.search(r"\s.*[?.!=]\Z|(\s+[^\s(]+){4}|\d\s*[+*]\s*\d|\uff1f\Z", cell) for cell in cells
    )
    return has_sentence or not any(character.isalpha() for character in "".join(cells))


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if len(names) == 1 and "\N{FULLWIDTH COMMA}" in names[0]:
        raise InputError(f"{place}: a full-width comma separates no columns. Use , or ;.")
    named = list(map(plain_name, names))
    if len(set(named)) < len(named):
        raise InputError(f"{place}: two columns have the same name, or none.")
    return names
