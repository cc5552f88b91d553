"""Where a run stands, and keeping its folder in step with that. It needs no model."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any, NotRequired, Self, TypedDict, cast

from agentrl.episode import Episode
from agentrl.errors import InputError
from agentrl.metrics.curves import best_step
from agentrl.metrics.names import users_numbers
from agentrl.metrics.statistics import Evaluation, evaluation_of
from agentrl.metrics.terminal import Display
from agentrl.metrics.timing import TimeSpent
from agentrl.run.resuming import Start, find_start
from agentrl.run.saving import Saver, StartWriting, WriteTensors
from agentrl.run.setup.run_setup import RunSetup
from agentrl.store import atomic
from agentrl.store.checkpoints import Progress
from agentrl.store.episode_files import episode_file, read_step
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import Metrics

_log = logging.getLogger(__name__)


class Summary(TypedDict):
    """The dict that `train`, `sft` and `Session.finish` return, and that `summary.json` holds."""

    steps: int
    """The number of steps that were trained."""
    before: Evaluation | None
    """The evaluation before training, with `success`, `reward` and more, or None."""
    after: Evaluation | None
    """The evaluation after the last step, or None."""
    model: str
    """The folder of the exported model."""
    best_step: NotRequired[int]
    """The step of the checkpoint that `run.keep_best` has kept."""
    logged: NotRequired[Metrics]
    """What `Session.log` was given after the last step."""


class RunRecord:
    def __init__(self, start: Start, folder: RunFolder, display: Display) -> None:
        self.start, self.setup, self.folder, self.display = start, start.setup, folder, display
        self.progress = start.progress
        """As of the last whole step."""
        on_disk = start.progress if start.is_own else Progress()
        self.time_spent = TimeSpent()
        self.saver = Saver(folder.checkpoints, on_disk, self._tidy)
        self.state, self.logged = deepcopy(self.progress.state), dict(self.progress.logged)

    @classmethod
    @contextmanager
    def opened(cls, setup: RunSetup, display: Display) -> Iterator[Self]:
        folder = RunFolder(setup.directory)
        with folder.locked():
            if folder.marker.exists():
                folder.clear_leftovers()
            start = find_start(setup, folder)
            if start.is_complete:
                if start.lineage != folder.lineage():
                    start.lineage.write(folder.marker)
                display.say(f"{folder} is finished. Raise run.steps or run.epochs to go on.")
            elif start.is_own:
                display.say(f"Resuming {folder} after step {start.progress.step}")
            else:
                display.say(f"In {folder}" + f", from {start.checkpoint}" * bool(start.checkpoint))
            with closing((record := cls(start, folder, display)).saver):
                yield record

    def begin(self) -> None:
        """Once the model has loaded, so that a start that fails changes nothing."""
        self.folder.begin(self.setup.recipe, self.start.lineage, self.saver.on_disk.step)

    @property
    def at_end(self) -> bool:
        return self.setup.is_over(self.progress)

    def log(self, numbers: Mapping[str, float]) -> None:
        self.logged |= users_numbers(numbers)

    def checked_state(self) -> dict[str, Any]:
        """A copy, as a resumed run would find it."""
        try:
            if (copy := json.loads(json.dumps(self.state))) == self.state:
                return dict(copy)
            problem = "Use lists for tuples, text for keys, and None for NaN."
        except (TypeError, ValueError, RecursionError) as error:
            problem = f"{error}."
        raise InputError(f"session.state must be JSON data, or it would not resume. {problem}")

    def note_users_part(self) -> None:
        """What a loop does after `update` belongs to that step, even if it is saved already."""
        self.progress = replace(self.progress, state=self.checked_state(), logged=dict(self.logged))
        self.saver.amend(self.progress)

    def save(self, write: WriteTensors) -> None:
        """On return, the last whole step is on disk."""
        with self.time_spent.on("saving"):
            if self._prepare_to_save():
                self.saver.save(self.progress, write)

    def start_saving(self, start: StartWriting) -> None:
        with self.time_spent.on("saving"):
            if self._prepare_to_save():
                self.saver.start(self.progress, start)

    def is_unsaved_best(self, result: Evaluation) -> bool:
        """Whether `run.keep_best` wants a checkpoint of this step, whose evaluation is stored."""
        metric, step = self.setup.recipe.run.keep_best, self.progress.step
        if metric is None:
            return False
        if result[metric] is None:
            raise InputError("run.keep_best: the environment reports no success. Use reward.")
        begun = self.saver.newest.step
        return step != begun and best_step(self.folder, metric, {step, begun} - {0}) == step

    def evaluation(self, step: int) -> Evaluation | None:
        """A summary outlasts the episodes that it was made from."""
        lineage = self.start.lineage
        for summary in filter(None, [self.folder.stored_summary(), *lineage.summaries[::-1]]):
            found = {
                lineage.first_step: summary.get("before"),
                summary["steps"]: summary.get("after"),
            }
            if found.get(step):
                return cast(Evaluation, found[step])
        return evaluation_of(episodes) if (episodes := self._evaluated(step)) else None

    def summarize(self) -> Summary:
        last = self._evaluated(self.progress.step)
        summary = Summary(
            steps=self.progress.step,
            before=self.evaluation(self.start.lineage.first_step),
            after=self.evaluation(self.progress.step),
            model=f"{self.folder}/{self.folder.model.name}",
        )
        if (best := self._best_step()) is not None:
            summary["best_step"] = best
        if self.logged:
            summary["logged"] = dict(self.logged)
        atomic.write_text(self.folder.summary, json.dumps(summary, indent=2) + "\n")
        if last:
            self.display.sample(last[0])
        self.display.evaluations({"before": summary["before"], "after": summary["after"]})
        if spent := self.time_spent.sentence():
            self.display.say(spent)
        self.display.say(f"The trained model is in {summary['model']}")
        if best is not None:
            self.display.say(f"The best checkpoint is {self.folder}/checkpoints/{best:06d}")
        return summary

    def _prepare_to_save(self) -> bool:
        """Returns whether there is anything to save."""
        self.display.phase("Saving")
        self.saver.wait()
        if is_new := self.progress.step != self.saver.on_disk.step:
            self._note_outputs()
        return is_new

    def _tidy(self, saved_step: int) -> None:
        """Old checkpoints go only once the new one is whole."""
        run, lineage = self.setup.recipe.run, self.start.lineage
        if lineage.awaits_checkpoint:
            lineage.awaits_checkpoint = False
            lineage.write(self.folder.marker)
        self.folder.checkpoints.prune(saved_step, run.keep_checkpoints, self._best_step())
        if run.keep_episodes is not None:
            self.folder.prune_episodes(saved_step, run.keep_episodes)

    def _best_step(self) -> int | None:
        metric = self.setup.recipe.run.keep_best
        return None if metric is None else best_step(self.folder, metric)

    def _evaluated(self, step: int) -> list[Episode]:
        return read_step(episode_file(self.folder.episodes, step, "eval"))

    def _note_outputs(self) -> None:
        """An environment's log or cache must not keep its run from resuming."""
        lineage = self.start.lineage
        changed = self.start.inputs.changed_files()
        self.start.inputs.outputs.extend(changed)
        for key in changed:
            if lineage.inputs.pop(key, None):
                _log.warning(
                    "%s changes while the run goes on, so it is not checked.", changed[key]
                )
        if changed:
            lineage.outputs = [*lineage.outputs, *changed]
            lineage.write(self.folder.marker)
