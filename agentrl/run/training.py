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
from agentrl.run.statistics import evaluation_of
from agentrl.run.workbench import Workbench, open_workbench


async def run_training(plan: Plan, folder: RunFolder, start: Progress, display: Display) -> int:
    """Train from `start` to the end, export and evaluate. Returns the last step."""
    async with open_workbench(plan, display) as bench, open_source(bench) as next_batch:
        compute = bench.compute
        learner = await compute.run(Learner, bench, folder, start)
        folder.begin(plan.recipe, plan.command, start.step)

        with closing(MetricsLog(folder, start.step, plan.recipe)) as log:

            async def publish(last: bool = False) -> None:
                """Hand the weights to the engine, and evaluate them if that is due."""
                step, every = learner.progress.step, plan.recipe.eval.every
                await bench.engine.publish(learner.progress.policy_version)
                if last or step == 0 or (every and step % every == 0):
                    await _evaluate(bench, folder, log, step)
                    # Again, so that the next step finds the cache as it would after resuming.
                    await bench.engine.publish(learner.progress.policy_version)
                    bench.engine.take_counters()

            await publish()
            try:
                while learner.progress.step < plan.steps and not plan.tasks.exhausted:
                    started = time.monotonic()
                    batch = await next_batch(
                        learner.progress.step + 1, learner.progress.policy_version
                    )
                    await compute.run(learner.learn, batch, started, log)
                    await publish()
            finally:  # also after a signal or a failure; it queues behind an update under way
                compute.submit(learner.save).result()
            await compute.run(learner.export)
            await publish(last=True)
    return learner.progress.step


async def _evaluate(bench: Workbench, folder: RunFolder, log: MetricsLog, step: int) -> None:
    file = episode_file(folder.episodes, step, "eval")
    if bench.plan.eval_tasks and not file.exists():
        episodes = await bench.evaluate(step)
        write_episodes(file, episodes)
        log.evaluation(step, result := evaluation_of(episodes))
        if step < bench.plan.steps:
            bench.display.evaluations({"eval" if step else "before": result})
