"""The training loop. RL and SFT differ only in where episodes come from, and in the loss."""

import time
from contextlib import closing

from agentrl.metrics.log import MetricsLog
from agentrl.metrics.statistics import evaluation_of
from agentrl.metrics.terminal import Display
from agentrl.run.runtime import Runtime, open_runtime
from agentrl.run.setup import RunSetup
from agentrl.run.stages.rollout import open_source
from agentrl.run.stages.update import Learner
from agentrl.store.checkpoints import Progress
from agentrl.store.episode_files import episode_file, write_episodes
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import Metrics


async def run_training(
    setup: RunSetup, folder: RunFolder, start: Progress, display: Display
) -> int:
    """Train from `start` to the end, export and evaluate. Returns the last step."""
    async with open_runtime(setup, display) as runtime:
        compute = runtime.compute
        learner = await compute.run(Learner, runtime, folder, start)
        folder.begin(setup.recipe, setup.command, start.step)

        async def publish(last: bool = False) -> float:
            """Hand the weights to the engine, and evaluate them if due. Returns the sync's time."""
            step, every, started = learner.progress.step, setup.recipe.eval.every, time.monotonic()
            is_due = setup.eval_tasks and (last or step == 0 or (every and step % every == 0))
            is_due = is_due and not episode_file(folder.episodes, step, "eval").exists()
            if runtime.engine is None or not (is_due or (setup.command == "train" and not last)):
                return 0
            display.phase("Syncing")
            await runtime.engine.publish(learner.progress.policy_version)
            seconds = time.monotonic() - started
            if is_due:
                await _evaluate(runtime, folder, log, step)
                # Again, so that the next step finds the cache as it would after resuming.
                await runtime.engine.publish(learner.progress.policy_version)
                runtime.engine.take_counters()
            return seconds

        async def release() -> None:
            if runtime.engine is not None:
                await runtime.engine.release()

        await release()  # which also waits for its start
        with closing(MetricsLog(folder, start.step, setup.recipe)) as log:
            try:
                async with open_source(runtime) as next_batch:
                    while (
                        now := learner.progress
                    ).step < setup.steps and not setup.tasks.exhausted:
                        spent: Metrics = {"time/syncing": await publish()}
                        started = time.monotonic()
                        playing = next_batch(now.step + 1, now.policy_version)
                        batch = await runtime.watching_ranks(playing)
                        await release()
                        spent["time/waiting"] = time.monotonic() - started
                        await compute.run(learner.learn, batch, spent, log)
                await release()
            except BaseException:
                if runtime.engine is not None:  # saving may need its memory
                    await runtime.engine.aclose()
                raise
            finally:  # also after a signal or a failure; it queues behind an update under way
                compute.submit(learner.save).result()
            await compute.run(learner.export)
            await publish(last=True)
    return learner.progress.step


async def _evaluate(runtime: Runtime, folder: RunFolder, log: MetricsLog, step: int) -> None:
    episodes = await runtime.evaluate(step)
    write_episodes(episode_file(folder.episodes, step, "eval"), episodes)
    log.evaluation(step, result := evaluation_of(episodes))
    if step < runtime.setup.steps:
        runtime.display.evaluations({"eval" if step else "before": result})
