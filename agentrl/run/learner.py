"""The part of a step that must happen whole, on the compute thread: update, record, save."""

import logging
import time
from dataclasses import replace

from agentrl.errors import InputError, RunError
from agentrl.model.weights import export_model
from agentrl.run import atomic
from agentrl.run.checkpoints import Progress
from agentrl.run.episode_files import episode_file, write_episodes
from agentrl.run.folder import RunFolder
from agentrl.run.metrics_log import MetricsLog
from agentrl.run.sources import Batch
from agentrl.run.workbench import Workbench
from agentrl.trainer.optimizer import learning_rate

_MAX_NONFINITE_STEPS = 3
_log = logging.getLogger(__name__)


class Learner:
    def __init__(self, bench: Workbench, folder: RunFolder, progress: Progress) -> None:
        self._bench, self._folder = bench, folder
        self._trainer = bench.make_trainer()
        reference = self._trainer.reference
        checksum = None if reference is None else reference.checksum()
        if progress.step and checksum != progress.reference_checksum:
            raise InputError(
                f"The weights in {bench.plan.recipe.model.path} have changed since this run began, "
                "and they are its KL reference. Restore them, or choose another run.dir."
            )
        if progress.step:
            self._trainer.optimizer.load(folder.checkpoints.path(progress.step))
        self.progress = replace(progress, reference_checksum=checksum)
        self._unsaved = False

    def learn(self, batch: Batch, started: float, log: MetricsLog) -> None:
        plan, before = self._bench.plan, self.progress
        step, played = before.step + 1, time.monotonic()
        self._bench.display.phase("Training")
        lr = learning_rate(plan.recipe.trainer, step, plan.steps)
        self._unsaved = False  # if this step breaks off, the weights belong to no step
        report = self._trainer.update(batch.groups, lr)
        trained = time.monotonic()

        write_episodes(episode_file(self._folder.episodes, step, "train"), batch.episodes)
        metrics = {
            "seconds": trained - started,
            **batch.metrics,
            **report.metrics(),
            "lr": lr,
            "time/playing": played - started,
            "time/training": trained - played,
        }
        log.step(step, metrics)
        self._bench.display.step(step, plan.steps, metrics)

        counters = report.counters
        all_skipped = counters.nonfinite_updates and not counters.updates
        self.progress = replace(
            before,
            updates=before.updates + counters.updates,
            step=step,
            tasks_taken=plan.tasks.taken,
            policy_version=before.policy_version if all_skipped else step,
            nonfinite_streak=before.nonfinite_streak + 1 if counters.nonfinite_updates else 0,
        )
        self._unsaved = True
        if self.progress.nonfinite_streak >= _MAX_NONFINITE_STEPS:
            raise RunError(
                f"The gradient was not finite in {_MAX_NONFINITE_STEPS} steps in a row. "
                "Look for huge rewards, lower trainer.lr, or use trainer.precision=fp32."
            )
        if counters.nonfinite_updates:
            _log.warning("Step %d skipped an update: its gradient was not finite.", step)
        elif not self.progress.updates:
            _log.warning(
                "The model is unchanged so far: in each group, all episodes earned the same."
            )
        if step % plan.recipe.run.save_every == 0:
            self.save()

    def save(self) -> None:
        """Checkpoint the last whole step, unless that is done."""
        if self._unsaved:
            self._unsaved = False
            self._bench.display.phase("Saving")
            keep = self._bench.plan.recipe.run.keep_checkpoints
            self._folder.checkpoints.save(self.progress, self._trainer.optimizer.save, keep)

    def export(self) -> None:
        with atomic.replacing(self._folder.model) as partial:
            partial.mkdir()
            export_model(self._bench.model.weights(), self._bench.files, partial)
