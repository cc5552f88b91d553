"""Grading in processes, which every instance of the environment shares."""

import math
import os
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from pathlib import Path

from agentrl import Action, WorkerError, WorkerPool

from .numerals import plain_number

_SECONDS = 20
_IN_WORKER = Path(__file__).with_name("in_worker.py")


@cache
def _pool(function: str) -> WorkerPool:
    size = min(8, os.cpu_count() or 1)
    return WorkerPool(f"{_IN_WORKER}:{function}", size=size, timeout=_SECONDS)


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
    return any(_pool("is_right").call_blocking(response, each) for each in gold_texts(gold))


async def grade_async(response: str, gold: str) -> bool:
    """An answer that breaks the grader is wrong. As a failure, it would escape training."""
    try:
        return bool(await _pool("is_right").call(response, gold))
    except (TimeoutError, WorkerError):
        await _pool("is_right").call(gold, gold)  # it raises if the gold is to blame
        return False


async def easyr1_scores(target: str, action: Action, gold: str) -> dict[str, float]:
    """A reply that was cut off earns no more than an empty one: its answer may be half of one."""
    responses = [action.reply, ""] if action.cut_off else [action.reply]
    found = [await _easyr1_scores(target, each, action.reply_tokens, gold) for each in responses]
    return min(found, key=lambda scores: scores["overall"])


async def _easyr1_scores(target: str, response: str, tokens: int, gold: str) -> dict[str, float]:
    sample = {"response": response, "response_length": tokens, "ground_truth": gold}
    scores = await _pool("easyr1_reward").call(target, sample)
    overall = scores.get("overall") if isinstance(scores, Mapping) else None
    if not isinstance(overall, int | float) or not math.isfinite(overall):
        raise ValueError(f"{target} must give a dict with a finite `overall`, got {scores!r}")
    return {name: value for name, value in scores.items() if value is not None}
