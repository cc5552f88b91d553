"""Reading text files as editors and spreadsheets save them."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl.errors import InputError

MAX_ROW_CHARACTERS, MAX_ROW_NESTING = 2**26, 64
TOO_LONG = f"a row has at most {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"a row is nested at most {MAX_ROW_NESTING} deep"


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a UTF-8 or UTF-16 file. Any byte order mark is dropped, and line ends become LF."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def valid_unicode(text: str) -> str:
    """Lone surrogates can be neither tokenized nor stored."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def plain_number(value: Any) -> Any:
    """For `json.dumps(default=)`: NumPy's and torch's numbers and arrays are JSON data too."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is not JSON data")
    return value.tolist()


def strict_json(text: str, place: str) -> Any:
    """Refuses what `json` would misread or choke on. Bad syntax stays a JSONDecodeError."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise InputError(f"{place}: {TOO_DEEP}.") from None
    except ValueError as error:
        raise InputError(f"{place}: {str(error).partition(';')[0]}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name[:40]!r} is there twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_json_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line number."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    # Not splitlines(): JSON strings may hold U+2028 and other line breaks unescaped.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LONG}.")
        try:
            row = strict_json(line, f"{path}, line {number}")
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number}: {error.msg} at column {error.colno}. "
                "Each line must be one JSON object."
            ) from error
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: expected a JSON object, got {line[:40]}")
        yield number, row
