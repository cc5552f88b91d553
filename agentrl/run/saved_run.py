"""Reading a run folder, finished or still being written. It needs no torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from agentrl.config.loading import load_recipe
from agentrl.config.schema import Recipe
from agentrl.episode import Episode, Group, Split
from agentrl.errors import InputError
from agentrl.run.episode_files import episode_files, read_table
from agentrl.run.folder import RunFolder
from agentrl.textfiles import read_text

Curve = dict[int, float]
"""A metric's value at each step that has one."""


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        folder = RunFolder(Path(path).expanduser())
        if not (folder.path / "run.json").is_file():
            inside = runs_under(folder.path)
            hint = f"Did you mean {inside[0]}?" if inside else "It has no run.json."
            raise InputError(f"{path} is not a run folder. {hint}")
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
            raise InputError(f"--steps: {self.folder.path} has steps {min(files)} to {max(files)}.")
        return chosen

    def training_curves(self) -> dict[str, Curve]:
        path, curves = self.folder.metrics, dict[str, Curve]()
        lines = read_text(path).split("\n") if path.exists() else []
        for number, line in enumerate(lines, start=1):
            try:
                metrics = json.loads(line.strip() or '{"step": 0}')
                step = int(metrics.pop("step"))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                if number == len(lines):  # it is being written
                    break
                raise InputError(f"{path}, line {number}: not the metrics of a step.") from error
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    curves.setdefault(name, {})[step] = value
        return curves

    def evaluation_curves(self) -> dict[str, Curve]:
        """As in `summary.json`: a failed episode counts as 0."""
        curves = dict[str, Curve]()
        for step, path in self.files("eval").items():
            rows = read_table(path, ["error", "success", "reward"]).to_pylist()
            for name in ("success", "reward"):
                known = [row[name] for row in rows if row["error"] is None]
                if known := [value for value in known if value is not None]:
                    curves.setdefault(f"eval/{name}", {})[step] = sum(known) / len(rows)
        return curves


def runs_under(path: Path) -> list[Path]:
    """`path` if it is a run folder, and the run folders up to four levels below it."""
    markers = (found for depth in range(5) for found in path.glob("*/" * depth + "run.json"))
    return sorted(marker.parent for marker in markers if marker.is_file())


def played_groups(episodes: list[Episode]) -> list[Group]:
    """One file's episodes as an estimator meets them: by task, without those that failed."""
    groups: dict[int, Group] = {}
    for episode in episodes:
        if not episode.failed:
            groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())
