"""Tables for the terminal and for Markdown and CSV files."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# An underscore inside a word is no markup, and names such as per_step are full of them.
_MARKUP = re.compile(r"[\\`*\[<&$~]|(?<![^\W_])_|_(?![^\W_])")


def as_text(text: str) -> str:
    """So that Markdown shows it as it is, on one line."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def csv_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell
            for cell in row
        )
    return text.getvalue()


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned, so that it reads in a terminal as well."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
