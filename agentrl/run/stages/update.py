"""Stage 4: from advantages to new weights, metrics and stored episodes, on the compute thread."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import numpy as np

from agentrl.advantages.credit import has_signal
from agentrl.advantages.results import average_shared_turns
from agentrl.engines.protocol import gap_error
from agentrl.episode import ADVANTAGE_PART, Episode, Group, Turn, played, played_turns
from agentrl.errors import InputError, RunError
from agentrl.metrics.log import MetricsLog
from agentrl.metrics.statistics import step_metrics
from agentrl.run.record import RunRecord
from agentrl.run.runtime import Runtime
from agentrl.run.stages.arguments import place_of
from agentrl.run.stages.rollout import Rollouts
from agentrl.store.episode_files import episode_file, write_episodes
from agentrl.store.saved_run import Metrics
from agentrl.trainer.optimizer import schedule
from agentrl.trainer.rank import Rank
from agentrl.trainer.report import TrainerCounters, UpdateReport
from agentrl.trainer.rows import loss_columns

_MAX_NONFINITE_STEPS = 3
_NO_METRICS = {"kl", "value_target"}
_COUNT = re.compile(r"(mix/[^/]+/)?(episodes|failed|endings/.+)")
_log = logging.getLogger(__name__)


class Updater:
    def __init__(self, runtime: Runtime, record: RunRecord, log: MetricsLog) -> None:
        assert runtime.trainers is not None
        self._runtime, self._trainers, self._setup = runtime, runtime.trainers, runtime.setup
        self._record, self._log = record, log
        self.broke_off = False
        """Whether the ranks are between the state of `record.progress` and the next step's."""

    def check(self, groups: list[Group]) -> None:
        """Before anything changes, so that the user can mend the groups and try again."""
        self._record.saver.check()
        self._record.checked_state()
        shown = played_turns(groups) if self._setup.recipe.loss.is_users_own else []
        columns = {name for turn in shown for name in loss_columns(turn)}
        for episode in played(groups):
            if self._setup.has_scorers and not episode.is_scored:
                raise InputError("update: the recipe has a scorer or a teacher. Call score first.")
            for turn in episode.turns:
                if problem := next(self._problems(turn, columns), None):
                    raise InputError(f"update: {place_of(episode, turn)} {problem}.")

    def train(self, groups: list[Group], rollouts: Rollouts) -> Metrics:
        setup, record, before = self._setup, self._record, self._record.progress
        step = before.step + 1
        record.display.phase("Training")
        share = schedule(setup.recipe.trainer, step, setup.steps)
        average_shared_turns(groups)
        # First, since all that fails after the weights have moved costs the unsaved steps.
        episodes = _to_store(rollouts.played, groups, step)
        write_episodes(episode_file(record.folder.episodes, step, "train"), episodes)
        of_episodes = step_metrics(episodes)
        if roots := [ep for ep in episodes if ep.parent is None and setup.recipe.rollout.branching]:
            # Where a branch starts depends on how its root went, so it is no fair sample.
            counts = {name: n for name, n in of_episodes.items() if _COUNT.fullmatch(name)}
            of_episodes = step_metrics(roots) | counts

        self.broke_off, started = True, time.monotonic()
        report = self._update(groups, share, step)
        rollouts.seconds["time/training"] += time.monotonic() - started
        metrics = {
            "seconds": sum(rollouts.seconds.values()),
            **of_episodes,
            **({} if setup.chats is None else {"reward": None}),
            **rollouts.metrics(),
            **report.metrics(),
            "lr": share * setup.recipe.trainer.lr,
            **rollouts.seconds,
            **record.logged,
        }
        if setup.command == "train":
            metrics |= self._of_trained(groups)
            if metrics["logprob_gap"] is None:  # every token was sampled by an older version
                metrics["logprob_gap"] = metrics["engine/probe_gap"]
        line = self._log.step(step, metrics | record.time_spent.end_step(metrics))

        setup.tasks.observe(rollouts.played, rollouts.ahead)
        counters, record.logged = report.counters, {}
        sampled = rollouts.counts["engine/sampled_tokens"]
        all_skipped = counters.nonfinite_updates and not counters.updates
        record.progress = replace(
            before,
            step=step,
            updates=before.updates + counters.updates,
            sampled_tokens=before.sampled_tokens + sampled,
            tasks=setup.tasks.state(),
            given_tasks=rollouts.given_tasks,
            usable_rate=list(rollouts.rate),
            policy_version=before.policy_version if all_skipped else step,
            nonfinite_streak=before.nonfinite_streak + 1 if counters.nonfinite_updates else 0,
            state=record.checked_state(),
            logged={},
        )
        self.broke_off = False
        record.display.step(step, setup.steps, metrics)
        if not groups:
            _log.warning("Step %d had no episodes to train on.", step)
        self._report_skips(step, counters)
        if step % setup.recipe.run.save_every == 0:
            self.start_saving()
        return line

    def start_saving(self) -> None:
        if self._record.at_end:  # nothing is left to do meanwhile, so a copy would be wasted
            self.save()
        else:
            self._record.start_saving(
                lambda folder: self._trainers.start(Rank.start_saving, folder.resolve())
            )

    def save(self) -> None:
        if not self.broke_off:
            self._record.save(lambda folder: self._trainers.run(Rank.save, folder.resolve()))
        else:
            self._record.saver.wait()
            _log.warning(
                "An update broke off halfway, so the run resumes from its last checkpoint."
            )

    def _update(self, groups: list[Group], share: float, step: int) -> UpdateReport:
        version = self._record.progress.policy_version
        try:
            report = self._trainers.run(Rank.update, groups, share, version)
        except Exception:
            with suppress(Exception):  # the ranks may be gone
                self.broke_off = not self._trainers.run(Rank.abandon_update)
            raise
        if report.gap_too_wide:
            self.broke_off = False
            raise gap_error(f"Step {step}", report.total.gap or 0, self._runtime.gap_limit)
        return report

    def _problems(self, turn: Turn, columns: set[str]) -> Iterator[str]:
        has_advantage = turn.advantage is not None or "advantage" in turn.columns
        has_parts = any(name.startswith(ADVANTAGE_PART) for name in turn.columns)
        if missing := columns - turn.columns.keys():
            yield f"lacks columns[{min(missing)!r}], which other turns have"
        if misspelt := turn.columns.keys() & {"advantages", "weights"}:
            yield f"has columns[{min(misspelt)!r}], which the loss knows as {min(misspelt)[:-1]!r}"
        if min(turn.columns.get("weight", [0])) < 0:
            yield "has a weight below 0"
        if self._setup.command != "train":
            if has_advantage or has_parts:
                yield "has an advantage, which SFT would ignore. Set columns['weight']"
            return
        column, mean = turn.columns.get("advantage"), turn.estimated_mean
        if column is not None and turn.advantage != mean == float(np.mean(column)):
            yield "has credit by token, which outranks its advantage. Change columns['advantage']"
        if turn.trained and not has_advantage:
            yield "has no advantage. Call credit, or set turn.advantage"
        if self._setup.has_critic and "value_target" not in turn.scores:
            yield "has no target for the critic. Call credit, or set scores['value_target']"
        if turn.policy_version is None:
            yield "was not sampled by the model"
        if not 0 <= (lag := self._lag(turn)) <= (limit := self._setup.recipe.rollout.max_staleness):
            yield f"was sampled {lag} steps ago, and rollout.max_staleness is {limit}"

    def _lag(self, turn: Turn) -> int:
        return self._record.progress.policy_version - (turn.policy_version or 0)

    def _of_trained(self, groups: list[Group]) -> Metrics:
        turns = played_turns(groups)
        lags = list(map(self._lag, turns)) or [0]
        metrics: Metrics = {
            "groups": len(groups),
            "groups_with_signal": sum(map(has_signal, groups)),
            "staleness": fmean(lags),
            "staleness_max": max(lags),
        }
        for name in sorted({name for turn in turns for name in turn.scores} - _NO_METRICS):
            metrics[f"scores/{name}"] = fmean(t.scores[name] for t in turns if name in t.scores)
        if self._setup.has_kl_in_reward:
            scored = [turn for turn in turns if "kl" in turn.scores]
            tokens = sum(len(turn.sampled_ids) for turn in scored)
            metrics["kl"] = sum(turn.scores["kl"] for turn in scored) / tokens if scored else None
        return metrics

    def _report_skips(self, step: int, counters: TrainerCounters) -> None:
        progress = self._record.progress
        if progress.nonfinite_streak >= _MAX_NONFINITE_STEPS:
            raise RunError(
                f"The gradient was not finite in {_MAX_NONFINITE_STEPS} steps in a row. "
                "The same command resumes with a lower trainer.lr, or trainer.precision=fp32. "
                "Huge rewards need a change to the environment, and run.accept or a new run.dir."
            )
        if counters.nonfinite_updates:
            _log.warning("Step %d skipped an update: its gradient was not finite.", step)
        elif counters.guarded_updates:
            _log.warning("Step %d skipped an update: its ratio passed loss.ratio_guard.", step)
        elif not progress.updates:
            _log.warning("The model is unchanged so far: every advantage or weight was 0.")


def _to_store(all_played: list[Group], trained: list[Group], step: int) -> list[Episode]:
    """Each once, and as it was trained: one that was dropped has no advantage."""

    def untrained(turn: Turn) -> Turn:
        (copy := replace(turn)).forget_credit()
        return copy

    given = {(ep.group, ep.index): replace(ep, step=step) for ep in reversed(played(trained))}
    dropped = [
        replace(episode, turns=list(map(untrained, episode.turns)))
        for group in all_played
        for episode in group
        if (episode.group, episode.index) not in given
    ]
    return sorted([*given.values(), *dropped], key=lambda episode: (episode.group, episode.index))
