"""Which checkpoints exist, which are whole, and where the run stood in each."""

import json
import logging
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from agentrl.digests import digest_of, file_digests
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
    usable_rate: list[float] = field(default_factory=list)
    """Recent groups: the usable ones, and all. It decides how many tasks start ahead of need."""
    policy_version: int = 0
    nonfinite_streak: int = 0
    updates: int = 0
    sampled_tokens: int = 0
    reference_checksum: int | None = None
    """Of the base model, in a run from before `run.json` had hashes."""
    state: dict[str, Any] = field(default_factory=dict)
    """The user's."""
    logged: dict[str, float | None] = field(default_factory=dict)
    """The user's numbers for the next step's metrics."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"{step:06d}"

    def replacing(self, step: int) -> AbstractContextManager[Path]:
        """Where to write its tensors and then its manifest. It counts once the block has ended."""
        return atomic.replacing(self.path(step), _is_own)

    def prune(self, newest: int, keep: int, best: int | None) -> None:
        # Any later one is damaged, and must not push out a whole one.
        older = [step for step in self.steps() if step <= newest][:-keep]
        for path in (self.path(step) for step in older if step != best):
            if path.is_symlink() or not (foreign := _foreign_files(path)):
                atomic.remove(path)
            else:
                _say_once(f"{path} is kept, since it holds {foreign[0]}, which is not the run's.")

    def amend(self, progress: Progress) -> None:
        """The checkpoint of its step, whose tensors stay."""
        file = self.path(progress.step) / _MANIFEST
        manifest = json.loads(file.read_bytes()) | {"format": FORMAT}
        atomic.write_text(file, _with_progress(manifest, progress))

    def latest(self) -> Progress | None:
        """The last whole checkpoint. None only if there is none at all, damaged or not."""
        for step in reversed(steps := self.steps()):
            try:
                return self.whole(step)
            except _DamagedError as error:
                if not self.path(step).exists() and self.steps() != steps:
                    return self.latest()  # a run that is under way has pruned it
                _log.warning("%s", error)
        if steps:
            raise InputError(
                f"No checkpoint in {self.folder} is whole. Restore one, or choose another run.dir."
            )
        return None

    def steps(self) -> list[int]:
        names = (path.name for path in self.folder.glob("*"))
        return sorted(int(n) for n in names if n.isdecimal() and self.path(int(n)).name == n)

    def hashes(self, step: int) -> object:
        """What its manifest says of its tensors' files, which are not read."""
        try:
            manifest = json.loads((self.path(step) / _MANIFEST).read_bytes())
            return manifest["hashes" if "hashes" in manifest else "files"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(self.path(step), error) from error

    def whole(self, step: int) -> Progress:
        try:
            return self._verified(step)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(self.path(step), error) from error

    def _verified(self, step: int) -> Progress:
        path = self.path(step)
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise InputError(f"{path} has checkpoint format {manifest['format']}. Upgrade AgentRL.")
        for name, size in manifest["files"].items():
            if (found := (path / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes, not {size}")
        hashes = manifest.get("hashes", {})  # format 1 has none
        for name, digest in file_digests(path / Path(name).name for name in hashes).items():
            if digest != hashes[name]:
                raise ValueError(f"{name} is not as it was written")
        progress = manifest["progress"]
        if manifest.get("progress_hash", digest := digest_of([json.dumps(progress)])) != digest:
            raise ValueError(f"{_MANIFEST} is not as it was written")
        if manifest["format"] == 1:
            progress["tasks"] = {"taken": progress.pop("tasks_taken")}
        if progress["step"] != step:
            raise ValueError(f"it is that of step {progress['step']}")
        return Progress(**progress)


def write_manifest(folder: Path, progress: Progress, known: dict[str, str]) -> None:
    """`known` has the hashes of files that need not be read again."""
    hashes = known | file_digests(file for file in folder.iterdir() if file.name not in known)
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    manifest = {"format": FORMAT, "files": sizes, "hashes": hashes}
    (folder / _MANIFEST).write_text(_with_progress(manifest, progress))


class _DamagedError(InputError):
    pass


def _damaged(checkpoint: Path, error: Exception) -> _DamagedError:
    return _DamagedError(f"Checkpoint {checkpoint} is damaged. {describe(error)}")


def _with_progress(manifest: dict[str, Any], progress: Progress) -> str:
    own = {"progress": vars(progress), "progress_hash": digest_of([json.dumps(vars(progress))])}
    return json.dumps(manifest | own, indent=2)


def _is_own(name: str) -> bool:
    return bool(re.fullmatch(r"__\d+_\d+\.distcp|\.metadata|\.?checkpoint\.json(\.partial)?", name))


def _foreign_files(checkpoint: Path) -> list[str]:
    names = (file.name for file in checkpoint.iterdir())
    return sorted(name for name in names if not _is_own(name) and name != ".DS_Store")


@cache
def _say_once(warning: str) -> None:
    _log.warning("%s", warning)
