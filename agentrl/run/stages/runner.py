"""The stages on a loaded model, and when its devices pass between the engine and the trainer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from typing import Any, TypeVar

from agentrl.episode import Group
from agentrl.metrics.log import MetricsLog
from agentrl.metrics.statistics import Evaluation, evaluation_of
from agentrl.rollout.groups import cancel_all
from agentrl.run.exporting import export_trained, refuse_another_base
from agentrl.run.record import RunRecord
from agentrl.run.runtime import Runtime, open_runtime
from agentrl.run.stages.arguments import GivenTasks
from agentrl.run.stages.rollout import Keep, Rollouts
from agentrl.run.stages.score import check_served_models, score
from agentrl.run.stages.update import Updater
from agentrl.store.episode_files import episode_file, write_episodes
from agentrl.store.saved_run import Metrics
from agentrl.trainer.rank import Rank
from agentrl.watchdog.alarm import RESCUES

T = TypeVar("T")


@asynccontextmanager
async def open_stages(record: RunRecord) -> AsyncIterator["StageRunner"]:
    """However it ends, the last whole step is saved."""
    setup, step = record.setup, record.progress.step * record.start.is_own
    async with open_runtime(setup, record.display) as runtime:
        if setup.command == "train":
            await check_served_models(runtime)
        await runtime.compute.run(_load_checkpoint, runtime, record)
        record.begin()
        if runtime.engine is not None:
            await runtime.engine.release()  # which also waits for its start
        with closing(MetricsLog(record.folder, step, setup.recipe)) as log:
            stages = StageRunner(runtime, record, log)

            def save() -> None:
                try:
                    runtime.compute.submit(record.saver.wait).result()
                finally:
                    runtime.compute.submit(stages.updater.save).result()

            RESCUES.append(save)
            try:
                async with aclosing(stages.rollouts.scheduler):
                    yield stages
            finally:
                RESCUES.remove(save)
                try:
                    await cancel_all(stages.handovers)
                    if runtime.engine is not None:  # saving may need its memory
                        await runtime.engine.aclose()
                finally:
                    save()


class StageRunner:
    def __init__(self, runtime: Runtime, record: RunRecord, log: MetricsLog) -> None:
        self._runtime, self._record, self._log, self._setup = runtime, record, log, runtime.setup
        self.rollouts = Rollouts(runtime, record.progress.given_tasks, record.progress.usable_rate)
        self.updater = Updater(runtime, record, log)
        self.handovers: list[asyncio.Task[None]] = []

    async def rollout(self, tasks: GivenTasks | None, keep: Keep | None) -> list[Group]:
        self._record.saver.check()
        now, every = self._record.progress, self._setup.recipe.eval.every
        is_first = now.step == self._record.start.lineage.first_step
        if self._lacks_evaluation and (is_first or (every and now.step % every == 0)):
            await self.evaluate()
        # Also after an evaluation, so that the step finds the cache as it would after resuming.
        if self._setup.command == "train":
            await self._publish()
        return await self.rollouts.play(now.step + 1, now.policy_version, tasks, keep)

    async def score(self, groups: list[Group]) -> None:
        await self._release()
        started = time.monotonic()
        self.rollouts.counts.update(await score(self._runtime, groups))
        self.rollouts.seconds["time/training"] += time.monotonic() - started

    async def update(self, groups: list[Group]) -> Metrics:
        self.updater.check(groups)
        await self._release()
        step = self._record.progress.step
        try:
            return await self._runtime.compute.run(
                lambda: self.updater.train(groups, self.rollouts)
            )
        finally:
            if self._record.progress.step > step:
                self.rollouts.begin_step()

    async def evaluate(self, is_last: bool = False) -> Evaluation:
        assert self._runtime.engine is not None
        await self._publish()
        step = self._record.progress.step
        with self._record.time_spent.on("evaluating"):
            episodes = await self._runtime.evaluate(step)
        self._runtime.engine.take_counters()  # they are no step's
        write_episodes(episode_file(self._record.folder.episodes, step, "eval"), episodes)
        self._log.evaluation(step, result := evaluation_of(episodes))
        if not is_last:
            is_first = step == self._record.start.lineage.first_step
            self._record.display.evaluations({"before" if is_first else "eval": result})
        if self._record.is_unsaved_best(result):
            await self._release()
            await self._runtime.compute.run(self.updater.start_saving)
        return result

    async def save(self) -> None:
        await self._release()
        await self._runtime.compute.run(self.updater.save)

    async def finish(self) -> None:
        await self.rollouts.scheduler.aclose()
        with self._record.time_spent.on("saving"):
            await self._runtime.compute.run(export_trained, self._runtime, self._record.folder)
        if self._lacks_evaluation:
            await self.evaluate(is_last=True)

    @property
    def _lacks_evaluation(self) -> bool:
        file = episode_file(self._record.folder.episodes, self._record.progress.step, "eval")
        return bool(self._setup.eval_tasks) and not file.exists()

    async def _publish(self) -> None:
        assert self._runtime.engine is not None
        self._record.display.phase("Syncing")
        started = time.monotonic()
        version = self._record.progress.policy_version
        await self._hand_over(partial(self._runtime.engine.publish, version))
        self.rollouts.seconds["time/syncing"] += time.monotonic() - started

    async def _release(self) -> None:
        started = time.monotonic()
        if self._runtime.engine is not None:
            await self._hand_over(self._runtime.engine.release)
        self.rollouts.seconds["time/waiting"] += time.monotonic() - started

    async def _hand_over(self, start: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """One that an interrupt cuts short goes on first, or the engine would be left halfway."""
        if self.handovers and not self.handovers[0].done():
            await asyncio.shield(self.handovers[0])
        self.handovers = [asyncio.create_task(start())]
        await asyncio.shield(self.handovers[0])


def _load_checkpoint(runtime: Runtime, record: RunRecord) -> None:
    assert runtime.trainers is not None
    start = record.start
    if not start.has_known_model:
        refuse_another_base(runtime.files.folder, start.progress)
    if start.checkpoint is not None:
        runtime.trainers.run(Rank.load, start.checkpoint.resolve())
