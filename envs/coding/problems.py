"""Generated problems on lists of numbers. A tenth of all problems is kept for evaluation."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple
from zlib import crc32

_TESTS = 3

# The words, the code, and the same again as a function: no text is run outside a sandbox.
_FILTERS: list[tuple[str, str, Callable[[int, int], bool]]] = [
    ("greater than {k}", "x > {k}", lambda x, k: x > k),
    ("less than {k}", "x < {k}", lambda x, k: x < k),
    ("divisible by {k}", "x % {k} == 0", lambda x, k: x % k == 0),
    ("not divisible by {k}", "x % {k} != 0", lambda x, k: x % k != 0),
]
_RESULTS: list[tuple[str, str, Callable[[list[int]], int]]] = [
    ("the sum", "sum(x for x in xs if {keep})", sum),
    ("the count", "sum(1 for x in xs if {keep})", len),
    ("the largest", "max(x for x in xs if {keep})", max),
    ("the smallest", "min(x for x in xs if {keep})", min),
    ("the sum of the squares", "sum(x * x for x in xs if {keep})", lambda v: sum(x * x for x in v)),
]


class Problem(NamedTuple):
    question: str
    expression: str
    """What a right `solve(xs)` returns."""
    tests: list[str]


def generate(rng: Random, split: str) -> Problem:
    while True:
        (which, keep, keeps), (what, code, result) = rng.choice(_FILTERS), rng.choice(_RESULTS)
        k = rng.randrange(2, 30)
        question = (
            f"Write a Python function `solve(xs)` that returns {what} of the numbers in the list "
            f"`xs` that are {which.format(k=k)}."
        )
        if (crc32(question.encode()) % 10 == 0) == (split == "eval"):
            break
    tests = []
    for number in range(_TESTS):
        # Each filter keeps some of these. The first test lies close around its boundary.
        xs = [k - 1, k, k + 1] if number == 0 else [k * rng.randrange(2, 9), -k - 1]
        xs += [rng.randrange(-99, 100) for _ in range(8 * number)]
        rng.shuffle(xs)
        tests.append(f"assert solve({xs}) == {result([x for x in xs if keeps(x, k)])}")
    return Problem(question, code.format(keep=keep.format(k=k)), tests)
