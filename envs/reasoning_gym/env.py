"""A Reasoning Gym dataset as an environment: one question, one reply, and the package's score."""

import json
import os
from functools import cache
from typing import Annotated, Any
from zlib import crc32

import numpy as np
from pydantic import Field, JsonValue, PositiveFloat, validate_call

from agentrl import Env, InputError, Prompt, WorkerError, WorkerPool, register

from ..extras import require

_PROMPT = (
    "{{ question }}"
    "{% if tag %}\nPut your final answer between <{{ tag }}> and </{{ tag }}>.{% endif %}"
)
_MOST_DRAWS = 30  # as a multiple of the expected number


@register("reasoning-gym")
class ReasoningGym(Env):
    """A dataset of the reasoning-gym package, such as countdown or sudoku."""

    task_files = "none"

    @validate_call
    def __init__(
        self,
        *,
        dataset: str,
        options: dict[str, JsonValue] | None = None,
        answer_tag: Annotated[str, Field(pattern=r"^\w+$")] | None = "answer",
        prompt: str = _PROMPT,
        eval_share: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        timeout: PositiveFloat = 20,
    ) -> None:
        if {"seed", "size"} & set(options or ()):
            raise InputError("`seed` and `size` have no effect. Set run.seed and run.steps.")
        self._dataset = (dataset, json.dumps(options or {}))
        self._tag, self._eval_share = answer_tag, eval_share
        self._prompt = Prompt(prompt, ["question", "tag"])
        _check(*self._dataset, timeout)
        self._pool = _pool(timeout)

    async def reset(  # type: ignore[override]
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._split = (options or {}).get("split", "train")
        drawn, question, self._answer, self._entry = await self._draw(self.np_random)
        info: dict[str, Any] = {"dataset_seed": drawn}
        if self._answer is not None:
            info["gold_reply"] = self._as_reply(self._answer)
        return self._prompt.render(question=question, tag=self._tag), info

    async def _draw(self, rng: np.random.Generator) -> tuple[int, str, str | None, str]:
        """A question's text decides its split, since two seeds may give the same question."""
        is_eval = self._split == "eval"
        share = self._eval_share if is_eval else 1 - self._eval_share
        for _ in range(round(_MOST_DRAWS / (share or 1))):
            seed = int(rng.integers(2**31))
            question, answer, entry = await self._pool.call("generate", *self._dataset, seed)
            is_held_out = crc32(question.encode()) < self._eval_share * 2**32
            if is_held_out == is_eval or not self._eval_share:
                return seed, question, answer, entry
        raise InputError(
            f"{self._dataset[0]} has too few different questions to give some to `{self._split}`. "
            "Widen its options, or set env.options.eval_share=0."
        )

    async def step(  # type: ignore[override]
        self, action: str
    ) -> tuple[str, float, bool, bool, dict[str, Any]]:
        # Without a closing tag, nothing shows that an answer at the limit is whole.
        is_partial = self._tag is None and getattr(action, "cut_off", False)
        info: dict[str, Any] = {}
        try:
            reward = await self._score(None if is_partial else str(action))
        except (TimeoutError, WorkerError) as error:
            # As a failed episode, it would escape training. A broken scorer raises again here.
            reward, info["error"] = await self._score(None), str(error)
        info |= {"success": reward >= 1, "metrics": {"unreadable": float("error" in info)}}
        return "Done.", reward, True, False, info

    async def _score(self, reply: str | None) -> float:
        return float(await self._pool.call("score", *self._dataset, self._entry, reply, self._tag))

    async def demonstrate(  # type: ignore[override]
        self, skill: float, rng: np.random.Generator
    ) -> str:
        """The right answer with probability `skill`, and otherwise another question's."""
        answer = self._answer if rng.random() < skill else (await self._draw(rng))[2]
        if answer is None:
            raise NotImplementedError(f"{self._dataset[0]} gives no answers: use sft.chats")
        return self._as_reply(answer)

    def _as_reply(self, answer: str) -> str:
        return f"<{self._tag}>{answer}</{self._tag}>" if self._tag else answer


@cache
def _pool(timeout: float) -> WorkerPool:
    size = min(8, os.cpu_count() or 1)
    return WorkerPool(f"{__package__}.in_worker:serve", size=size, timeout=timeout)


@cache
def _check(dataset: str, options: str, timeout: float) -> None:
    """Generates one task, so that a wrong recipe is refused before a model is loaded."""
    require("reasoning_gym", "reasoning-gym>=0.1.25,<0.2")
    if problem := _pool(timeout).call_blocking("problem_with", dataset, options):
        raise InputError(problem)
