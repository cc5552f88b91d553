"""Grading in processes, which every instance of the environment shares."""

import math
import os
from decimal import Decimal
from functools import cache
from pathlib import Path

from agentrl import WorkerError, WorkerPool

from .numerals import plain_number

_SECONDS = 20
_IS_RIGHT = "in_worker.py:is_right"


@cache
def pool(function: str) -> WorkerPool:
    """`function` is in a file of this folder."""
    size = min(8, os.cpu_count() or 1)
    return WorkerPool(str(Path(__file__).with_name(function)), size=size, timeout=_SECONDS)


def gold_texts(gold: object) -> list[str]:
    """A list holds ways to write one answer."""
    texts = [_gold_text(each) for each in (gold if isinstance(gold, list) and gold else [gold])]
    if len({*map(plain_number, texts)} - {None}) > 1:  # or one root of two would be paid
        raise ValueError(
            f"the gold answers {gold!r} are different numbers. A list holds ways to write one "
            f"answer; if all are needed, write {', '.join(texts)!r}"
        )
    return texts


def _gold_text(gold: object) -> str:
    if isinstance(gold, float) and math.isfinite(gold):
        return format(Decimal(str(gold)), "f")  # math-verify takes the e of 1e-05 for Euler's
    if not isinstance(gold, str | int):
        raise ValueError(f"a gold answer must be text or a finite number, got {gold!r}")
    return str(gold)


def grade(response: str, gold: str | float | list[str | float]) -> bool:
    """Whether the response's final answer equals `gold`, or one in a list. It works in any thread.

    Where there is no verdict it raises: TimeoutError, or agentrl.WorkerError.
    """
    return any(pool(_IS_RIGHT).call_blocking(response, each) for each in gold_texts(gold))


async def grade_async(response: str, gold: str) -> bool:
    """An answer that breaks the grader is wrong. As a failure, it would escape training."""
    try:
        return bool(await pool(_IS_RIGHT).call(response, gold))
    except (TimeoutError, WorkerError):
        await pool(_IS_RIGHT).call(gold, gold)  # it raises if the gold is to blame
        return False
