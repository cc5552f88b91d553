"""Counted: what a large recipe's sampling waits for. `python -m benchmarks.scale.sampling`

The rollout stage, the agent loop and the tokenizing are the real ones, at the recipe's batch shape.
The engine is a stand-in on a simulated clock, whose unit is the time of one reply of full length.
Each request runs at the same speed, up to the servers' capacity.
"""

import asyncio
import math
import random
import tempfile
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

from transformers.utils.logging import disable_progress_bar

from agentrl import Env
from agentrl.authoring.tiny_model import write_model
from agentrl.config.loading import load_recipe
from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.engines.protocol import Completion, EngineCounters, Request
from agentrl.episode import VersionSpan
from agentrl.metrics.terminal import Display
from agentrl.model.devices.compute import ComputeThread
from agentrl.rollout.formats.encoder import ChatEncoder
from agentrl.run.runtime import Runtime
from agentrl.run.setup.run_setup import make_setup
from agentrl.run.stages.rollout import Rollouts
from benchmarks.staleness import SimulatedLoop

T = TypeVar("T")

STEPS = 20
MEDIAN_REPLY, REPLY_SIGMA = 0.4, 0.7
"""A reply's time is log-normal, and cut at 1."""
_PROMPT = "Name a number from the list, and say why you chose it. " * 3
_FEEDBACK = "That was not it, so look at the list again. " * 2
_REPLIES = [f"<think>It may be this one.</think>{number}" for number in range(64)]


class SamplingCounts(NamedTuple):
    rounds: float
    """The longest chain of groups, one after another, that a step waited for, on average."""
    waited: float
    """A step's mean wait, on the engine's clock."""
    played_per_used: float
    """Groups that reached the engine, for each that was trained. A replay counts again."""
    concurrency: int
    """The most requests that ran at once."""
    capacity: int


class Lottery(Env):
    """In `usable` of the tasks it pays the number that is named, and in the others nothing."""

    def __init__(self, usable: float) -> None:
        self._usable = usable

    def reset(self, *, seed: int | None = None, **_: Any) -> tuple[str, dict[str, Any]]:
        self._pays, self._turn = random.Random(seed).random() < self._usable, 0
        return _PROMPT, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._turn += 1
        return f"{self._turn}. {_FEEDBACK}", float(action) * self._pays, False, False, {}


class StandInEngine:
    def __init__(self, recipe: Recipe) -> None:
        self.capacity: int | None = capacity_of(recipe)
        """With None, the rollout stage refills in serial rounds."""
        self.replies: list[list[int]] = []
        self._room, self._version = asyncio.Semaphore(capacity_of(recipe)), 0
        self._running = self.most_running = self.groups_played = 0
        self.seeds: dict[Any, set[int]] = {}
        self.spans: dict[Any, tuple[float, float]] = {}
        """When each group's latest play sent its first request, and got its last reply."""

    async def generate(self, request: Request) -> Completion:
        clock, group = asyncio.get_running_loop().time, request.group
        if group not in self.seeds or request.seed in self.seeds[group]:
            self.seeds[group], self.spans[group] = set(), (clock(), clock())
            self.groups_played += 1
        self.seeds[group].add(request.seed)
        rng, version = random.Random(request.seed), self._version
        await self.take_time(request, rng)
        self.spans[group] = self.spans[group][0], clock()
        ids = list(rng.choice(self.replies))
        return Completion(ids, [-1.0] * len(ids), "stop", [VersionSpan(len(ids), version)])

    async def take_time(self, request: Request, rng: random.Random) -> None:
        async with self._room:
            self._running += 1
            self.most_running = max(self.most_running, self._running)
            try:
                await asyncio.sleep(min(1, rng.lognormvariate(math.log(MEDIAN_REPLY), REPLY_SIGMA)))
            finally:
                self._running -= 1

    async def publish(self, version: int) -> None:
        self._version = version

    def take_counters(self) -> EngineCounters:
        return EngineCounters()

    async def release(self) -> None:
        """It shares no device."""

    async def aclose(self) -> None:
        """It holds nothing."""


def count_sampling(
    recipe: Recipe,
    usable: float = 0.5,
    update: float = 0.5,
    steps: int = STEPS,
    given: StandInEngine | None = None,
) -> SamplingCounts:
    """From a run's start, when the share of `usable` groups is not known yet.

    `update` is the time between two rollouts, in which the episodes that are played ahead go on.
    """

    async def count() -> SamplingCounts:
        clock, rounds, waits, used = asyncio.get_running_loop().time, [], [], 0
        async with rollout_stage(recipe, usable, steps, given=given) as (rollouts, engine):
            for step in range(1, steps + 1):
                await engine.publish(step - 1)
                began, earlier = clock(), len(rollouts.played)
                used += len(await rollouts.play(step, step - 1))
                spans = (engine.spans["train", g[0].group] for g in rollouts.played[earlier:])
                rounds.append(_longest_chain(span for span in spans if span[1] > began))
                waits.append(clock() - began)
                await asyncio.sleep(update)
        played = engine.groups_played / used
        return SamplingCounts(
            fmean(rounds), fmean(waits), played, engine.most_running, capacity_of(recipe)
        )

    return simulated(count())


def count_tokenized(recipe: Recipe, keep_reasoning: bool) -> int:
    """The tokens that the tokenizer gives in one step, whose episodes all have `max_turns`."""
    encode, counts = ChatEncoder.encode, []

    def counted(encoder: ChatEncoder, text: str) -> list[int]:
        counts.append(len(ids := encode(encoder, text)))
        return ids

    async def count() -> int:
        async with rollout_stage(recipe, 1, 1, keep_reasoning) as (rollouts, _):
            with patch.object(ChatEncoder, "encode", counted):
                await rollouts.play(1, 0)
        return sum(counts)

    return simulated(count())


def capacity_of(recipe: Recipe) -> int:
    return recipe.engine.max_requests * len(recipe.engine.urls or place(recipe, "npu").servers)


def simulated(work: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(work)


@asynccontextmanager
async def rollout_stage(
    recipe: Recipe,
    usable: float,
    steps: int,
    keep_reasoning: bool = True,
    given: StandInEngine | None = None,
) -> AsyncIterator[tuple[Rollouts, StandInEngine]]:
    """Of the recipe it has the `rollout` section, the seed and the servers' capacity."""
    with tempfile.TemporaryDirectory() as folder, ComputeThread() as compute:
        model = Path(folder, "model")
        write_model([_PROMPT, _FEEDBACK, *_REPLIES], model, seed=0, window=2**20)
        shrunk = {
            "model": {"path": str(model)},
            "env": {"id": Lottery, "options": {"usable": usable}},
            "agent": {"options": {"keep_reasoning": keep_reasoning}},
            "rollout": recipe.rollout.model_dump(),
            "engine": {"kind": "vllm", "python": "stand-in"},
            "advantage": {"drop_flat_groups": True},
            "eval": {"tasks": 0},
            "run": {"dir": f"{folder}/run", "steps": steps, "seed": recipe.run.seed},
        }
        with closing(await make_setup("train", load_recipe(shrunk), "sampling")) as setup:
            with patch.object(Display, "say"):
                runtime = Runtime(setup, compute, Display())
            engine = given or StandInEngine(recipe)
            engine.replies = list(map(runtime.chat.written_reply, _REPLIES))
            runtime.trainers, runtime.engine = None, engine
            rollouts = Rollouts(runtime)
            async with aclosing(rollouts.scheduler):
                yield rollouts, engine


def _longest_chain(spans: Iterable[tuple[float, float]]) -> int:
    length, free_at = 0, -math.inf
    for start, end in sorted(spans, key=lambda span: span[1]):
        if start >= free_at:
            length, free_at = length + 1, end
    return length


def main() -> None:
    disable_progress_bar()
    print(f"Half the groups are usable. Means over a run's first {STEPS} steps")
    print(f"{'':28}rounds  replies waited  played per used  concurrency")
    for name in ("math/dapo-qwen3-32b", "math/dapo-qwen3-30b-a3b"):
        counts = count_sampling(load_recipe(name))
        print(
            f"{name:28}{counts.rounds:6.2f}{counts.waited:16.2f}{counts.played_per_used:17.2f}"
            f"{counts.concurrency:7} of {counts.capacity}",
            flush=True,
        )
    wordle = load_recipe("wordle/qwen3-1.7b")
    kept, dropped = (count_tokenized(wordle, keep) for keep in (True, False))
    print(f"Tokenized in a step of wordle/qwen3-1.7b: {kept:,}, or {dropped:,} without reasoning")


if __name__ == "__main__":
    main()
