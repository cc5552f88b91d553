"""The part of a step that must happen whole, on the compute thread: update, record, save."""

import logging
import time
from dataclasses import replace

import torch

from agentrl.advantages.credit import has_signal
from agentrl.engines.protocol import gap_error
from agentrl.episode import Group
from agentrl.errors import InputError, RunError
from agentrl.metrics.log import MetricsLog
from agentrl.model.weights import weights_checksum
from agentrl.run.exporting import write_adapter, write_model
from agentrl.run.runtime import Runtime
from agentrl.run.stages.rollout import Batch
from agentrl.store.checkpoints import Progress
from agentrl.store.episode_files import episode_file, write_episodes
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import Metrics
from agentrl.trainer.optimizer import schedule
from agentrl.trainer.rank import Rank
from agentrl.trainer.rows import played

_MAX_NONFINITE_STEPS = 3
_log = logging.getLogger(__name__)


class Learner:
    def __init__(self, runtime: Runtime, folder: RunFolder, progress: Progress) -> None:
        assert runtime.trainers is not None
        self._runtime, self._trainers, self._folder = runtime, runtime.trainers, folder
        recipe = runtime.setup.recipe
        rests_on_start = recipe.trainer.lora or (
            recipe.loss.kl and runtime.setup.command == "train"
        )
        checksum = weights_checksum(runtime.files.folder) if rests_on_start else None
        if progress.step and checksum != progress.reference_checksum:
            role = "base for its adapters" if recipe.trainer.lora else "KL reference"
            raise InputError(
                f"The weights in {recipe.model.path} have changed since this run began, "
                f"and they are its {role}. Restore them, or choose another run.dir."
            )
        if progress.step:
            self._trainers.run(Rank.load, folder.checkpoints.path(progress.step).resolve())
        self.progress = replace(progress, reference_checksum=checksum)
        self._unsaved = False

    def learn(self, batch: Batch, spent: Metrics, log: MetricsLog) -> None:
        """`spent` has the seconds that the step took so far, by cause."""
        setup, before = self._runtime.setup, self.progress
        step, started = before.step + 1, time.monotonic()
        self._runtime.display.phase("Training")
        share, targets = (
            schedule(setup.recipe.trainer, step, setup.steps),
            self._assess(batch.groups),
        )
        was_unsaved, self._unsaved = self._unsaved, False  # a step that breaks off is no step
        report = self._trainers.run(
            Rank.update, batch.groups, share, before.policy_version, targets
        )
        if report.gap_too_wide:
            self._unsaved = was_unsaved
            raise gap_error(f"Step {step}", report.total.gap or 0, self._runtime.gap_limit)
        spent = spent | {"time/training": time.monotonic() - started}

        write_episodes(episode_file(self._folder.episodes, step, "train"), batch.episodes)
        metrics = {
            "seconds": sum(seconds or 0 for seconds in spent.values()),
            **batch.metrics,
            **report.metrics(),
            "lr": share * setup.recipe.trainer.lr,
            **spent,
        }
        if setup.command == "train":
            metrics["groups_with_signal"] = sum(map(has_signal, batch.groups))
            if metrics["logprob_gap"] is None:  # every token was sampled by an older version
                metrics["logprob_gap"] = metrics["engine/probe_gap"]
            if setup.recipe.loss.kl_in == "reward":
                metrics["kl"] = _kl_per_token(batch.groups, setup.recipe.loss.kl)
        log.step(step, metrics)
        self._runtime.display.step(step, setup.steps, metrics)

        counters = report.counters
        all_skipped = counters.nonfinite_updates and not counters.updates
        self.progress = replace(
            before,
            updates=before.updates + counters.updates,
            step=step,
            tasks_taken=setup.tasks.taken,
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
        elif counters.guarded_updates:
            _log.warning("Step %d skipped an update: its ratio passed loss.ratio_guard.", step)
        elif not self.progress.updates:
            _log.warning("The model is unchanged so far: every advantage was 0.")
        if step % setup.recipe.run.save_every == 0:
            self.save()

    def save(self) -> None:
        """Checkpoint the last whole step, unless that is done."""
        if self._unsaved:
            self._unsaved = False
            self._runtime.display.phase("Saving")
            run = self._runtime.setup.recipe.run
            self._folder.checkpoints.save(
                self.progress,
                lambda folder: self._trainers.run(Rank.save, folder.resolve()),
                run.keep_checkpoints,
            )
            if run.keep_episodes is not None:
                self._folder.prune_episodes(self.progress.step, run.keep_episodes)

    def export(self) -> None:
        write_model(self._trainers, self._runtime.files, self._folder.model, torch.float32)
        if self._runtime.setup.recipe.trainer.lora is not None:
            write_adapter(
                self._trainers, self._runtime.setup.recipe.model.path, self._folder.adapter
            )

    def _assess(self, groups: list[Group]) -> list[list[float]]:
        """Credit that needs the model: KL inside the reward, and values. Returns their targets."""
        setup, loss = self._runtime.setup, self._runtime.setup.recipe.loss
        if setup.command != "train" or not (setup.has_critic or loss.kl_in == "reward"):
            return []
        found, episodes = self._trainers.run(Rank.assess, groups), played(groups)
        turns = (turn for episode in episodes for turn in episode.turns)
        for turn, divergence in zip(turns, found.divergences, strict=False):
            turn.charge("kl", -loss.kl * divergence)
        for episode, (*values, last) in zip(episodes, found.values, strict=False):
            episode.final_value = last
            for turn, value in zip(episode.turns, values, strict=True):
                turn.value = value
        setup.assign_advantages(groups)
        return [
            setup.members[ep.member].estimator.value_targets(ep) for ep in episodes if found.values
        ]


def _kl_per_token(groups: list[Group], coefficient: float) -> float | None:
    turns = [turn for episode in played(groups) for turn in episode.turns]
    charged = -sum(turn.charges["kl"] for turn in turns)
    return charged / coefficient / sum(len(turn.sampled_ids) for turn in turns) if turns else None
