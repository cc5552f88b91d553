"""The training loop. RL and SFT differ only in where episodes come from, and in the loss."""

import time
from contextlib import closing

from agentrl.model.compute import ComputeThread
from agentrl.run.checkpoints import Progress
from agentrl.run.display import Display
from agentrl.run.episode_files import episode_file, write_episodes
from agentrl.run.folder import RunFolder
from agentrl.run.learner import Learner
from agentrl.run.metrics_log import MetricsLog
from agentrl.run.plan import Plan
from agentrl.run.sources import make_source
from agentrl.run.statistics import evaluation_of
from agentrl.run.workbench import Workbench


async def run_training(plan: Plan, folder: RunFolder, start: Progress, display: Display) -> int:
    """Train from `start` to the end, export and evaluate. Returns the last step."""
    with ComputeThread() as compute:
        bench = await compute.run(Workbench, plan, compute, display)
        next_batch = make_source(bench)
        learner = await compute.run(Learner, bench, folder, start)
        folder.begin(plan.recipe, plan.command, start.step)

        with closing(MetricsLog(folder, start.step)) as log:
            if start.step == 0:
                await _evaluate(bench, folder, log, 0)
            await bench.engine.publish(start.policy_version)
            try:
                while learner.progress.step < plan.steps and not plan.tasks.exhausted:
                    started = time.monotonic()
                    batch = await next_batch(learner.progress.step + 1)
                    await compute.run(learner.learn, batch, started, log)
                    await bench.engine.publish(learner.progress.policy_version)
            finally:  # also after a signal or a failure; it queues behind an update under way
                compute.submit(learner.save).result()
            await compute.run(learner.export)
            await _evaluate(bench, folder, log, learner.progress.step)
    return learner.progress.step


async def _evaluate(bench: Workbench, folder: RunFolder, log: MetricsLog, step: int) -> None:
    if bench.plan.eval_tasks:
        episodes = await bench.evaluate(step)
        write_episodes(episode_file(folder.episodes, step, "eval"), episodes)
        log.evaluation(step, result := evaluation_of(episodes))
        if step == 0:
            bench.display.evaluations({"before": result})
