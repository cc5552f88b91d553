"""Word lists, and which words are kept for evaluation."""

import re
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path

from agentrl import InputError, read_table, read_text

_SHIPPED = Path(__file__).with_name("words.txt")
_LARGE_LIST = 100
_MAX_TITLE_LINES = 10
_HELD_OUT_SHARE = 0.1

Words = tuple[str, ...]


def is_word(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z]{5}", text) is not None


def load_words(source: Sequence[str] | str | int | None) -> Words:
    """A list, a file of words, so many of the shipped words, or all of them."""
    if source is None or isinstance(source, str):
        return _read_words(_SHIPPED if source is None else source)
    if isinstance(source, int):
        shipped = _read_words(_SHIPPED)
        if not 1 <= source <= len(shipped):
            raise InputError(f"words must be from 1 to {len(shipped)}, got {source}.")
        return tuple(sorted(_shuffled(shipped, b"pick")[:source]))
    return _checked([(f"words[{i}]", word) for i, word in enumerate(source)], "words")


@lru_cache(maxsize=16)
def secrets(words: Words, split: str) -> Words:
    """A large list keeps a tenth for evaluation. A short one is played whole in both splits."""
    if len(words) < _LARGE_LIST:
        return words
    shuffled, held_out = _shuffled(words, b"split"), round(len(words) * _HELD_OUT_SHARE)
    return shuffled[:held_out] if split == "eval" else shuffled[held_out:]


@lru_cache(maxsize=16)
def _shuffled(words: Words, purpose: bytes) -> Words:
    """By hash, so that the order depends on neither the run's seed nor the list's order."""
    return tuple(sorted(words, key=lambda word: blake2b(word.encode(), salt=purpose).digest()))


def _read_words(path: str | Path) -> Words:
    return _parse_words(read_text(path), str(path))


@lru_cache(maxsize=16)
def _parse_words(text: str, path: str) -> Words:
    """Every cell is a word. Under a header that says `word`, only those of that column are."""
    rows = [
        (f"{path}, line {number}", cells)
        for number, line in enumerate(text.split("\n"), start=1)
        if any(cells := _cells(line))
    ]
    for place, cells in rows[:2]:
        if cells[0].lower() == "words":
            raise InputError(f"{place}: is 'words' a header? Then write 'word'. Else move it down.")
    for _, cells in rows[:_MAX_TITLE_LINES]:
        others = [cell for cell in cells if cell and cell.lower() != "word"]
        if len(others) > 1 and all(map(is_word, others)):
            break  # the list has begun, and a later `word` is a mistake in it
        if names := [cell for cell in cells if cell.lower() == "word"]:
            table, name = read_table(path, ["word"]), names[0].strip()
            return _checked([(f"{path}, line {n}", row[name].strip()) for n, row in table], path)
        if is_word(others[0]):
            break
    return _checked([(place, cell) for place, cells in rows for cell in cells if cell], path)


def _cells(line: str) -> list[str]:
    return [cell.strip(' "\xa0') for cell in re.split(r"[,;\t]", line)]


def _checked(placed_words: list[tuple[str, str]], source: str) -> Words:
    for place, word in placed_words:
        if not is_word(word):
            raise InputError(f"{place}: {word[:40]!r} is not one word of five letters, a to z.")
    if not placed_words:
        raise InputError(f"{source} holds no words.")
    return tuple(dict.fromkeys(word.lower() for _, word in placed_words))
