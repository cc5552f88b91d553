"""Reading a run folder, finished or still being written. It needs no torch."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from agentrl.config.loading import load_recipe
from agentrl.config.schema import Recipe
from agentrl.episode import Episode, Group, Split
from agentrl.errors import InputError
from agentrl.store.episode_files import episode_files
from agentrl.store.folder import RunFolder
from agentrl.textfiles import read_text

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        folder = RunFolder(Path(path).expanduser())
        if not folder.path.exists():
            raise InputError(f"{path} is not a run folder. It does not exist.")
        if not folder.marker.is_file():
            inside = runs_under(folder.path)
            hint = f"Did you mean {inside[0]}?" if inside else "It has no run.json."
            raise InputError(f"{path} is not a run folder. {hint}")
        folder.lineage()
        return cls(folder)

    def recipe(self, **overrides: Any) -> Recipe:
        return load_recipe(self.folder.recipe, overrides)

    def files(self, split: Split) -> dict[int, Path]:
        found = episode_files(self.folder.episodes)
        return {step: path for step, path in found if path.stem.endswith(split)}

    def played(self, steps: range | None = None) -> dict[int, Path]:
        """The training episodes' files by step; of an `agentrl eval`, its own."""
        files = self.files("train") or self.files("eval")
        if not files:
            raise InputError(f"{self.folder.path} has no episodes yet.")
        chosen = {step: path for step, path in files.items() if steps is None or step in steps}
        if not chosen:
            has = f"{self.folder.path} has steps {min(files)} to {max(files)}"
            pruned = len(files) <= max(files) - min(files)
            raise InputError(
                f"--steps: {has}{', less those that run.keep_episodes pruned' * pruned}."
            )
        return chosen

    def metrics(self) -> dict[int, Metrics]:
        """Each step's finite numbers."""
        path, steps = self.folder.metrics, dict[int, Metrics]()
        lines = read_text(path).split("\n") if path.exists() else []
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                numbers = {name: float(value) for name, value in row.items() if value is not None}
                step = int(numbers.pop("step"))
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
                if number == len(lines) and line.startswith('{"step"'[: len(line)]):
                    break  # it is being written
                raise InputError(f"{path}, line {number}: not the metrics of a step.") from error
            steps[step] = {name: value for name, value in numbers.items() if math.isfinite(value)}
        return steps


def runs_under(path: Path, depth: int = 4) -> list[Path]:
    """`path` if it is a run folder, and the run folders up to `depth` levels below it."""
    if os.path.isfile(path / "run.json"):  # noqa: PTH113  (Path raises where it may not look)
        return [path, *runs_under(RunFolder(path).evals, 1)]
    folders = sorted(path.glob("[!.]*/")) if depth else []
    return [run for folder in folders for run in runs_under(folder, depth - 1)]


def played_groups(episodes: list[Episode]) -> list[Group]:
    """One file's episodes as an estimator meets them: by task, without those that failed."""
    groups: dict[int, Group] = {}
    for episode in episodes:
        if not episode.failed:
            groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())
