"""Reward functions that were written for EasyR1, verl or TRL."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from agentrl import Action, ActionError, InputError, WorkerError, read_text

from .grading import pool
from .reward_worker import Sample, Score


@dataclass(frozen=True)
class Rewards:
    weights: dict[str, float]
    """By `file.py:function`."""
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        functions: str | list[str] | None,
        weights: list[float] | None,
        options: dict[str, Any] | None,
    ) -> Self | None:
        targets = list(
            map(_located, [functions] if isinstance(functions, str) else functions or ())
        )
        if not targets:
            if weights or options:
                raise InputError("reward_weights and reward_kwargs need a reward_function.")
            return None
        if weights is not None and len(weights) != len(targets):
            raise InputError(f"reward_weights needs {len(targets)} numbers, one for each function.")
        if len(set(map(_name, targets))) < len(targets):
            raise InputError("reward_function: two functions have the same name.")
        return cls(dict(zip(targets, weights or [1.0] * len(targets), strict=True)), options or {})

    async def pay(
        self, action: Action, row: dict[str, Any], golds: list[str]
    ) -> tuple[float, dict[str, Any]]:
        """A reply that was cut off earns no more than an empty one: it may hold half an answer."""
        tokens, ids = action.reply_tokens, action.reply_ids
        sample = Sample(row=row, golds=golds, response=action.reply, tokens=tokens, ids=ids)
        if (paid := await self._weighted(sample)) is None:  # TRL too leaves it out of its group
            raise ValueError("every reward function gave None for this reply")
        if not action.cut_off:
            return paid
        try:
            most = await self._weighted(sample | {"response": ""})
        except WorkerError as error:
            problem = "a reply was cut off, so the functions must also score an empty one"
            raise ValueError(f"{problem}, but {error}") from error
        return paid if most is None or paid[0] <= most[0] else most

    async def _weighted(self, sample: Sample) -> tuple[float, dict[str, Any]] | None:
        rewards, parts = list[float](), dict[str, float]()
        metrics, notes = dict[str, float](), dict[str, Any]()
        for target, weight in self.weights.items():
            score = await self._score(target, sample)
            prefix = f"{_name(target)}/" if len(self.weights) > 1 else ""
            if (reward := score["reward"]) is not None:
                rewards.append(weight * reward)
                parts |= {_name(target): rewards[-1]} if prefix else {}
            parts |= {prefix + name: weight * part for name, part in score["parts"].items()}
            metrics |= score["metrics"]
            notes |= {prefix + name: note for name, note in score["notes"].items()}
        extras = {name: of for name, of in {"metrics": metrics, "notes": notes}.items() if of}
        return (sum(rewards), {"rewards": parts, **extras}) if rewards else None

    async def _score(self, target: str, sample: Sample) -> Score:
        try:
            score: Score = await pool("reward_worker.py:score").call(target, self.options, sample)
        except TimeoutError as error:  # as on an answer of 9^9^9^9
            raise ActionError(f"{_name(target)} gave {error}") from error
        return score


def _name(target: str) -> str:
    return target.rpartition(":")[2]


def _located(target: str) -> str:
    file, _, name = target.rpartition(":")
    if not (file.endswith(".py") and Path(file).expanduser().is_file()):
        raise InputError(f"reward_function must be file.py:function, got {target}.")
    if name not in re.findall(r"\w+", read_text(file)):
        raise InputError(f"reward_function: {file} has no '{name}'.")
    return f"{Path(file).expanduser().resolve()}:{name}"
