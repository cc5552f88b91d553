"""Which checkpoints exist, which are whole, and where the run stood in each."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentrl.errors import InputError, describe
from agentrl.store import atomic

FORMAT = 2
_MANIFEST = "checkpoint.json"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """With the weights and the recipe, all that decides the rest of a run."""

    step: int = 0
    tasks: dict[str, Any] = field(default_factory=dict)
    """The task source's state."""
    given_tasks: int = 0
    policy_version: int = 0
    nonfinite_streak: int = 0
    updates: int = 0
    reference_checksum: int | None = None
    state: dict[str, Any] = field(default_factory=dict)
    """The user's."""
    logged: dict[str, float | None] = field(default_factory=dict)
    """The user's numbers for the next step's metrics."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"{step:06d}"

    def save(self, progress: Progress, write_tensors: Callable[[Path], None], keep: int) -> None:
        """Old ones go only once the new one is whole."""
        with atomic.replacing(self.path(progress.step)) as partial:
            write_tensors(partial)
            sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
            (partial / _MANIFEST).write_text(_manifest(progress, sizes))
        # Any later one is damaged, and must not push out a whole one.
        for step in [step for step in self.steps() if step <= progress.step][:-keep]:
            atomic.remove(self.path(step))

    def amend(self, progress: Progress) -> None:
        """The checkpoint of its step, whose tensors stay."""
        file = self.path(progress.step) / _MANIFEST
        atomic.write_text(file, _manifest(progress, json.loads(file.read_bytes())["files"]))

    def latest(self) -> Progress | None:
        """The last whole checkpoint. None only if there is none at all, damaged or not."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self._verified(self.path(step))
            except InputError:
                raise
            except (OSError, ValueError, KeyError, TypeError) as error:
                _log.warning("Checkpoint %s is damaged. %s", self.path(step), describe(error))
        if steps:
            raise InputError(
                f"No checkpoint in {self.folder} is whole. Restore one, or choose another run.dir."
            )
        return None

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def _verified(self, path: Path) -> Progress:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(f"{path} has checkpoint format {manifest['format']}. Upgrade AgentRL.")
        for name, size in manifest["files"].items():
            if (found := (path / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes, not {size}")
        progress = manifest["progress"]
        if manifest["format"] == 1:
            progress["tasks"] = {"taken": progress.pop("tasks_taken")}
        return Progress(**progress)


def _manifest(progress: Progress, sizes: dict[str, int]) -> str:
    return json.dumps({"format": FORMAT, "progress": vars(progress), "files": sizes}, indent=2)
