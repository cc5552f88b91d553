"""Where a run stands, and keeping its folder in step with that. It needs no model."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from agentrl.episode import Episode
from agentrl.errors import InputError
from agentrl.metrics.names import users_numbers
from agentrl.metrics.statistics import Evaluation, evaluation_of
from agentrl.metrics.terminal import Display
from agentrl.run.setup import RunSetup
from agentrl.store import atomic
from agentrl.store.checkpoints import Progress
from agentrl.store.episode_files import episode_file, read_episodes
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import Metrics


class Summary(TypedDict):
    """What `summary.json` holds."""

    steps: int
    before: Evaluation | None
    after: Evaluation | None
    model: str
    logged: NotRequired[Metrics]
    """What `Session.log` was given after the last step."""


class RunRecord:
    def __init__(
        self, setup: RunSetup, folder: RunFolder, start: Progress, display: Display
    ) -> None:
        self.setup, self.folder, self.display = setup, folder, display
        self.progress = self._on_disk = start
        """As of the last whole step."""
        self.state, self.logged = deepcopy(start.state), dict(start.logged)
        self.is_complete = self.at_end and folder.summary.exists() and folder.model.exists()

    @classmethod
    @contextmanager
    def opened(cls, setup: RunSetup, display: Display) -> Iterator[Self]:
        folder = RunFolder(setup.directory)
        with folder.locked():
            start = folder.resume_point(setup.recipe, setup.command)
            record = cls(setup.resumed(start), folder, start, display)
            if record.is_complete:
                display.say(f"{folder.path} is finished. Raise run.steps or run.epochs to go on.")
            elif start.step:
                display.say(f"Resuming {folder.path} after step {start.step}")
            else:
                display.say(f"In {folder.path}")
            yield record

    @property
    def at_end(self) -> bool:
        return self.progress.step >= self.setup.steps or self.setup.tasks.remaining == 0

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
        if 0 < self.progress.step == self._on_disk.step and self.progress != self._on_disk:
            self.folder.checkpoints.amend(self.progress)
            self._on_disk = self.progress

    def save(self, write_tensors: Callable[[Path], None]) -> None:
        if self.progress.step == self._on_disk.step:
            return
        self.display.phase("Saving")
        run = self.setup.recipe.run
        self.folder.checkpoints.save(self.progress, write_tensors, run.keep_checkpoints)
        self._on_disk = self.progress
        if run.keep_episodes is not None:
            self.folder.prune_episodes(self.progress.step, run.keep_episodes)

    def evaluation(self, step: int) -> Evaluation | None:
        return evaluation_of(episodes) if (episodes := self._evaluated(step)) else None

    def summarize(self) -> Summary:
        last = self._evaluated(self.progress.step)
        summary = Summary(
            steps=self.progress.step,
            before=self.evaluation(0),
            after=evaluation_of(last) if last else None,
            model=str(self.folder.model),
        )
        if self.logged:
            summary["logged"] = dict(self.logged)
        atomic.write_text(self.folder.summary, json.dumps(summary, indent=2) + "\n")
        if last:
            self.display.sample(last[0])
        self.display.evaluations({"before": summary["before"], "after": summary["after"]})
        self.display.say(f"The trained model is in {self.folder.model}")
        return summary

    def _evaluated(self, step: int) -> list[Episode]:
        file = episode_file(self.folder.episodes, step, "eval")
        return read_episodes(file) if file.exists() else []
