"""Simulated: steps per hour with and without staleness. `python -m benchmarks.staleness`

The scheduler is the real one. Sampling and training are waits on a simulated clock, and a weight
sync takes no time.
"""

import asyncio
import selectors
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from agentrl.env.tasks.source import Task, TaskStream
from agentrl.episode import Episode
from agentrl.rollout.groups import independently
from agentrl.rollout.scheduler import Scheduler, steps_ahead

TASKS, GROUP, TURNS, SLOTS, STEPS, SEEDS = 8, 8, 6, 64, 100, 5


class _Clock(selectors.DefaultSelector):
    """Skips to the next timer instead of waiting for it."""

    now = 0.0

    def select(self, timeout: float | None = None) -> Any:
        self.now += timeout or 0
        return super().select(0)


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


class Result(NamedTuple):
    step_seconds: float
    worst_staleness: int


def simulate(
    sigma: float, staleness: int, training: float, seed: int, steps: int = STEPS
) -> Result:
    """A turn's latency is log-normal with a median of 1 s, and an update takes `training` s."""

    async def run() -> Result:
        slots, version, worst = asyncio.Semaphore(SLOTS), 0, 0

        async def play(task: Task, index: int, step: int) -> Episode:
            episode = Episode(env_id=None, seed=0, split="train", step=step, group=task.number)
            for seconds in np.random.default_rng([task.seed, index]).lognormal(0, sigma, TURNS):
                async with slots:
                    episode.metrics.setdefault("oldest", version)
                    await asyncio.sleep(seconds)
            return episode

        scheduler = Scheduler(play, independently(GROUP), concurrency=10**6)
        tasks = TaskStream(None, seed, None)
        for step in range(1, steps + 1):
            ahead = TASKS * steps_ahead(step, version, staleness, steps)
            scheduler.start(tasks.peek(TASKS + ahead), step, version)
            groups = await scheduler.play(tasks.take(TASKS), step)
            oldest = min(episode.metrics["oldest"] for group in groups for episode in group)
            worst = max(worst, version - int(oldest))
            await asyncio.sleep(training)
            version = step
        return Result(asyncio.get_running_loop().time() / steps, worst)

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(run())


def main() -> None:
    print(f"Simulated: {TASKS * GROUP} episodes a step, {TURNS} turns, {SLOTS} sampling slots")
    print("sigma  staleness  steps/hour  ratio (range over seeds)  worst staleness trained")
    for sigma in (1.0, 0.5):
        training = fmean(simulate(sigma, 0, 0, seed).step_seconds for seed in range(SEEDS)) / 2
        runs = [[simulate(sigma, s, training, seed) for seed in range(SEEDS)] for s in range(3)]
        for staleness, results in enumerate(runs):
            pairs = zip(runs[0], results, strict=True)
            ratios = [plain.step_seconds / result.step_seconds for plain, result in pairs]
            rate = 3600 / fmean(result.step_seconds for result in results)
            print(
                f"{sigma:5}  {staleness:9}  {rate:10.0f}  {fmean(ratios):.2f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})       "
                f"{max(result.worst_staleness for result in results)}"
            )


if __name__ == "__main__":
    main()
