"""What runs in a grading process: math-verify has no bound on its time but to be killed."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from math_verify import parse, verify
from sympy import Eq, Expr, MatrixBase, Set, Tuple

from .answers import marked_answer
from .numerals import plainly
from .wording import as_text, unmarked, verdict_by_wording

# Its own deadlines are off, and it would say so on every start.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_LEADING_ZEROS = re.compile(r"\A0+(?=\d+\Z)")
_WORDS = re.compile(r"[a-z]{2,}(?: (?!and |or )(?:[a-z]{2,}|a))*")
_CHOICE = re.compile(r"(?i:(?:option|choice) ?)?\(?([A-J])\s*(?:[:).](.*))?", re.DOTALL)
_ANOTHER_CHOICE = re.compile(
    r"\A(?:\W|\bor\b|\band\b)*[A-J](?:\W|\bor\b|\band\b|[A-J])*\Z"  # nothing but letters
    r"|\([A-J]\)|(?<![\w\\])[A-J][:).]\s*\S|\b(?i:or|and|option|choice) [A-J]\b"
)
_EULER = re.compile(r"(?<![A-Za-z\\])e(?![A-Za-z]|[-+]?\d)")
# math-verify rounds to six decimals, so to it all small numbers are equal.
_SMALL, _RELATIVE_TOLERANCE = 0.01, 1e-4


@lru_cache(maxsize=4096)  # short answers repeat within a group
def is_right(response: str, gold: str) -> bool:
    answer = marked_answer(response)
    if _WORDS.fullmatch(words := as_text(gold)):  # as math, "on" would equal "no"
        return as_text(response if answer is None else answer) == words
    given_text = unmarked(answer or "")
    choice = _CHOICE.fullmatch(given_text)
    if choice and (letter := re.fullmatch(r"\(?([A-J])\)?", unmarked(gold))):
        return choice[1] == letter[1] and not _ANOTHER_CHOICE.search(choice[2] or "")
    if answer and (verdict := verdict_by_wording(answer, gold)) is not None:
        return verdict
    readings: list[Callable[[str], str]] = [plainly]
    if _EULER.search(f"{gold} {given_text}"):  # so the e of 2e-1 may be Euler's too
        readings.append(lambda text: text)
    return any(_equal(read(gold), read(response), answer and read(answer)) for read in readings)


def _equal(gold: str, response: str, answer: str | None) -> bool:
    if not (expected := _as_expression(gold)):
        raise ValueError(f"the gold answer {gold!r} is not one that math-verify can read")
    given = _parse(response) if answer is None else _as_expression(answer)
    return bool(verify(expected, given, timeout_seconds=None)) and _close(expected[0], given[0])


def _close(gold: Any, given: Any) -> bool:
    """False only where small numbers differ, alone or in equations, sets and their like."""
    if isinstance(gold, Eq) != isinstance(given, Eq):
        gold, given = (each.rhs if isinstance(each, Eq) else each for each in (gold, given))
    first, second = _small_numbers(gold), _small_numbers(given)
    return len(first) != len(second) or all(
        abs(a - b) <= _RELATIVE_TOLERANCE * max(abs(a), abs(b))
        for a, b in zip(first, second, strict=True)
    )


def _small_numbers(value: Any) -> list[Any]:
    if isinstance(value, MatrixBase | Eq | Tuple | Set):
        parts = value if isinstance(value, MatrixBase) else value.args
        found = [number for part in parts for number in _small_numbers(part)]
        return sorted(found) if isinstance(value, Set) else found
    number = value.doit().evalf(30) if isinstance(value, Expr) and value.is_number else None
    return [number] if number is not None and number.is_real and abs(number) < _SMALL else []


def _as_expression(text: str) -> list[Any]:
    text = _LEADING_ZEROS.sub("", text.strip())
    is_delimited = re.search(r"(?<!\\)\$.*\$|\\boxed|\\[\[(]", text, re.S)
    return _parse(text if is_delimited else f"\\boxed{{{text}}}") or _parse(text)


def _parse(text: str) -> list[Any]:
    return list(parse(text, parsing_timeout=None))
