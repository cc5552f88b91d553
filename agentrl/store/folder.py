"""The run folder: who may write in it, and going back to its last checkpoint."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from agentrl.config.schema import Recipe
from agentrl.config.stored import read_stored_recipe, recipe_text
from agentrl.errors import InputError
from agentrl.store import atomic
from agentrl.store.checkpoints import Checkpoints
from agentrl.store.episode_files import FILE_NAME, episode_files
from agentrl.store.lineage import Lineage

_OWN_NAMES = (
    r"recipe\.yaml|metrics\.jsonl|(summary|run)\.json|model|adapter|weights|ground-truth-.*"
)
_log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.episodes = path / "episodes"
        self.evals = path / "evals"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.summary = path / "summary.json"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.marker = path / "run.json"

    def __str__(self) -> str:
        """For people."""
        here = Path.cwd()
        return str(self.path.relative_to(here) if self.path.is_relative_to(here) else self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is using {self}. Choose another run.dir, or if that is a "
                "Session of yours, close() it."
            ) from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write in {self}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def lineage(self) -> Lineage:
        """A newer format is refused."""
        return Lineage.read(self.marker)

    def stored_recipe(self) -> Recipe:
        return read_stored_recipe(self.recipe)

    def stored_summary(self) -> dict[str, Any] | None:
        try:
            summary = json.loads(self.summary.read_bytes())
        except (OSError, ValueError):
            return None
        return summary if isinstance(summary, dict) and "steps" in summary else None

    def logged_steps(self) -> list[int]:
        return [step for step, _ in self._metric_lines() if step is not None]

    def logged_metrics(self) -> list[tuple[int, dict[str, Any]]]:
        return [(step, json.loads(line)) for step, line in self._metric_lines() if step is not None]

    def begin(self, recipe: Recipe, lineage: Lineage, step: int) -> None:
        """Record the recipe, and drop what was written after `step`, since it is played again."""
        lineage.write(self.marker)
        self.summary.unlink(missing_ok=True)  # first, or it would vouch for the new recipe
        atomic.write_text(self.recipe, recipe_text(recipe))
        reached = 1 + max([lineage.steps or 0, step, *self.logged_steps()])
        for file_step, file in episode_files(self.episodes):
            if (file_step > step or step == 0) and file_step <= reached:
                file.unlink()
        if lines := self._metric_lines():
            if lines[-1][0] is None:
                _log.warning("The last line of %s is cut, and is dropped.", self.metrics)
                lines.pop()
            kept = (f"{line}\n" for number, line in lines if number is None or number <= step)
            atomic.write_text(self.metrics, "".join(kept))

    def clear_leftovers(self) -> None:
        """Of writes that a kill has cut short."""
        atomic.clear_leftovers(self.path, _OWN_NAMES)
        atomic.clear_leftovers(self.episodes, FILE_NAME.pattern)
        atomic.clear_leftovers(self.checkpoints.folder, r"\d{6,}")

    def prune_episodes(self, saved_step: int, keep: int) -> None:
        """Step 1 stays for ground truth, and the evaluations for the summary and the curves."""
        for step, file in episode_files(self.episodes):
            if 1 < step <= saved_step - keep and file.stem.endswith("train"):
                file.unlink()

    def require_checkpoint(self, step: int, key: str) -> None:
        if step not in (kept := self.checkpoints.steps()):
            has = f"those of steps {', '.join(map(str, kept))}" if kept else "none"
            raise InputError(f"{key}: {self} has no checkpoint of step {step}. It has {has}.")

    def refuse_foreign_files(self) -> None:
        """In a folder that no run has begun in."""
        ours = (self.recipe, self.metrics, self.summary, self.episodes, self.model, self.adapter)
        for path in (*ours, self.checkpoints.folder):
            if os.path.lexists(path):
                raise InputError(
                    f"run.dir: {self} is not a run folder, and a run would overwrite "
                    f"{path.name} in it. Choose another."
                )

    def refuse_inputs_inside(self, inputs: Mapping[str, list[Path]]) -> None:
        replaced = (self.model, self.adapter, self.checkpoints.folder, self.metrics, self.summary)
        episodes = {file.resolve() for _, file in episode_files(self.episodes)}
        for key, path in ((key, path) for key, paths in inputs.items() for path in paths):
            spellings = path.absolute(), path.resolve()
            ours = (self.path.resolve() / own.name for own in replaced)
            if spellings[1] in episodes or any(
                each.is_relative_to(own) for own in (*replaced, *ours) for each in spellings
            ):
                raise InputError(
                    f"{key}: {path} is, or lies in, something that the run in {self} replaces. "
                    "Move it, or choose another run.dir."
                )

    def _metric_lines(self) -> list[tuple[int | None, str]]:
        def step_of(line: str) -> int | None:
            try:
                return int(json.loads(line)["step"])
            except (ValueError, KeyError, TypeError):
                return None

        text = self.metrics.read_text(errors="replace") if self.metrics.exists() else ""
        return [(step_of(line), line) for line in text.split("\n") if line.strip()]


def named_checkpoint(path: Path) -> tuple[RunFolder, int] | None:
    """The run and the step, if `path` has the form of a checkpoint's. It may be gone."""
    for spelling in (path.expanduser(), path.expanduser().resolve()):
        run = RunFolder(spelling.parent.parent)
        is_numbered = spelling.name.isascii() and spelling.name.isdecimal()
        if is_numbered and spelling.parent == run.checkpoints.folder and run.marker.is_file():
            return run, int(spelling.name)
    return None
