"""The training loop. RL and SFT differ only in where episodes come from, and in the loss."""

import time
from contextlib import closing

from agentrl.run.checkpoints import Progress
from agentrl.run.display import Display
from agentrl.run.episode_files import episode_file, write_episodes
from agentrl.run.folder import RunFolder
from agentrl.run.learner import Learner
from agentrl.run.metrics_log import MetricsLog
from agentrl.run.plan import Plan
from agentrl.run.sources import open_source
from agentrl.run.statistics import Metrics, evaluation_of
from agentrl.run.workbench import Workbench, open_workbench


async def run_training(plan: Plan, folder: RunFolder, start: Progress, display: Display) -> int:
    """Train from `start` to the end, export and evaluate. Returns the last step."""
    async with open_workbench(plan, display) as bench:
        compute = bench.compute
        learner = await compute.run(Learner, bench, folder, start)
        folder.begin(plan.recipe, plan.command, start.step)

        async def publish(last: bool = False) -> float:
            """Hand the weights to the engine, and evaluate them if due. Returns the sync's time."""
            step, every, started = learner.progress.step, plan.recipe.eval.every, time.monotonic()
            is_due = plan.eval_tasks and (last or step == 0 or (every and step % every == 0))
            is_due = is_due and not episode_file(folder.episodes, step, "eval").exists()
            if bench.engine is None or not (is_due or (plan.command == "train" and not last)):
                return 0
            display.phase("Syncing")
            await bench.engine.publish(learner.progress.policy_version)
            seconds = time.monotonic() - started
            if is_due:
                await _evaluate(bench, folder, log, step)
                # Again, so that the next step finds the cache as it would after resuming.
                await bench.engine.publish(learner.progress.policy_version)
                bench.engine.take_counters()
            return seconds

        async def release() -> None:
            if bench.engine is not None:
                await bench.engine.release()

        await release()  # which also waits for its start
        with closing(MetricsLog(folder, start.step, plan.recipe)) as log:
            try:
                async with open_source(bench) as next_batch:
                    while (now := learner.progress).step < plan.steps and not plan.tasks.exhausted:
                        spent: Metrics = {"time/syncing": await publish()}
                        started = time.monotonic()
                        playing = next_batch(now.step + 1, now.policy_version)
                        batch = await bench.watching_ranks(playing)
                        await release()
                        spent["time/waiting"] = time.monotonic() - started
                        await compute.run(learner.learn, batch, spent, log)
                await release()
            except BaseException:
                if bench.engine is not None:  # saving may need its memory, and must not wait for it
                    await bench.engine.aclose()
                raise
            finally:  # also after a signal or a failure; it queues behind an update under way
                compute.submit(learner.save).result()
            await compute.run(learner.export)
            await publish(last=True)
    return learner.progress.step


async def _evaluate(bench: Workbench, folder: RunFolder, log: MetricsLog, step: int) -> None:
    episodes = await bench.evaluate(step)
    write_episodes(episode_file(folder.episodes, step, "eval"), episodes)
    log.evaluation(step, result := evaluation_of(episodes))
    if step < bench.plan.steps:
        bench.display.evaluations({"eval" if step else "before": result})
