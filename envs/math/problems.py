"""Generated problems, in levels. A tenth of all problems is kept for evaluation."""

from collections.abc import Callable
from hashlib import blake2b
from random import Random
from typing import NamedTuple


class Problem(NamedTuple):
    question: str
    expression: str
    """For the calculator."""
    answer: int


def _sum(rng: Random) -> Problem:
    a, b = rng.randrange(50), rng.randrange(50)
    return Problem(f"What is {a} + {b}?", f"{a} + {b}", a + b)


def _two_steps(rng: Random) -> Problem:
    a, b, c = rng.randrange(2, 30), rng.randrange(2, 13), rng.randrange(100)
    return Problem(f"What is {a} * {b} - {c}?", f"{a} * {b} - {c}", a * b - c)


def _equation(rng: Random) -> Problem:
    a, b, x = rng.randrange(2, 20), rng.randrange(1, 200), rng.randrange(-50, 100)
    return Problem(f"Solve {a}x + {b} = {a * x + b} for x.", f"({a * x + b} - {b}) / {a}", x)


def _story(rng: Random) -> Problem:
    crates, size, price = rng.randrange(3, 40), rng.randrange(12, 60), rng.randrange(2, 10)
    bad, cost = rng.randrange(1, 30), rng.randrange(5, 24)
    question = (
        f"A grocer buys {crates} crates of {size} melons at ${cost} a crate. {bad} of the melons "
        f"spoil, and the rest sell for ${price} each. What is the profit, in dollars?"
    )
    expression = f"({crates} * {size} - {bad}) * {price} - {crates} * {cost}"
    return Problem(question, expression, (crates * size - bad) * price - crates * cost)


_LEVELS: dict[int, Callable[[Random], Problem]] = {1: _sum, 2: _two_steps, 3: _equation, 4: _story}


def generate(level: int, rng: Random, split: str) -> Problem:
    while True:
        problem = _LEVELS[level](rng)
        held_out = int.from_bytes(blake2b(problem.question.encode()).digest()) % 10 == 0
        if held_out == (split == "eval"):
            return problem
