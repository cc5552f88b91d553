"""Seeing what each reward function gives, and the errors that a rubric turns into a 0."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import verifiers as vf

_SCORES: ContextVar["Scores"] = ContextVar("scores")


@dataclass
class Scores:
    parts: dict[str, float] = field(default_factory=dict)
    """Each function's value times its weight."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The values of the functions whose weight is 0."""
    errors: list[BaseException] = field(default_factory=list)

    @classmethod
    def of_this_episode(cls) -> Self:
        """Episodes share the rubric, but each is an asyncio task."""
        _SCORES.set(scores := cls())
        return scores


def watch_rubrics(env: Any) -> None:
    for rubric in dict.fromkeys(_rubrics(env.rubric)):
        if rubric.has_group_rewards:
            names = ", ".join(each.__name__ for each in rubric.funcs)
            raise ValueError(
                f"The rubric ({names}) has a function that scores a whole group, and AgentRL "
                "scores each episode alone. Remove that function, or write it as an estimator."
            )
        rubric.funcs = list(map(_watched, rubric.funcs, rubric.weights))
        if isinstance(rubric, vf.MathRubric):
            rubric.logger.addFilter(_note_handled_error)


def _rubrics(rubric: Any) -> Iterator[Any]:
    """Those of a `RubricGroup` and of an `EnvGroup` come before the group's own."""
    members = getattr(rubric, "env_map", {}).values()
    for inner in (*getattr(rubric, "rubrics", ()), *(member.rubric for member in members)):
        yield from _rubrics(inner)
    yield rubric


def _watched(function: Callable[..., Any], weight: float) -> Callable[..., Any]:
    name = function.__name__

    @functools.wraps(function)  # the rubric reads its name and its parameters
    async def watched(**arguments: Any) -> float:
        scores = _SCORES.get()
        try:
            result = function(**arguments)
            value = float(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            if weight:  # otherwise only a metric is missing, and the rubric logs why
                scores.errors.append(error)
            raise
        found = scores.parts if weight else scores.metrics
        found[name] = found.get(name, 0.0) + value * (weight or 1)
        return value

    return watched


def _note_handled_error(record: logging.LogRecord) -> bool:
    """`MathRubric` itself catches the loss of its grading process, logs a warning and gives 0."""
    if record.levelno == logging.WARNING and (error := sys.exception()) is not None:
        _SCORES.get().errors.append(error)
    return True
