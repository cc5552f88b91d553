"""Reading a run folder, finished or still being written. It needs no torch."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from agentrl.advantages.shaping import failure_rewards
from agentrl.advantages.trajectory import Floats
from agentrl.config.loading import load_recipe
from agentrl.config.schema import Recipe
from agentrl.episode import Episode, Group, Split
from agentrl.errors import InputError
from agentrl.store.episode_files import episode_files, read_table
from agentrl.store.folder import RunFolder
from agentrl.textfiles import read_text

Metrics = dict[str, float | None]
Curve = dict[int, float]
"""A metric's value at each step that has one."""


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        folder = RunFolder(Path(path).expanduser())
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

    def evaluations(self) -> dict[int, Metrics]:
        """As in `summary.json`."""
        steps = dict[int, Metrics]()
        for step, path in self.files("eval").items():
            rows = read_table(path, ["error", "success", "reward", "member"]).to_pylist()
            played = [row for row in rows if row["error"] is None]
            floors = failure_rewards((row["member"], row["reward"]) for row in played)
            rewards = (r["reward"] if r["error"] is None else floors[r["member"]] for r in rows)
            steps[step] = {"eval/reward": fmean(rewards)} if played else {}
            if reporting := {row["member"] for row in played if row["success"] is not None}:
                silent = {row["member"] for row in played} - reporting
                among = sum(row["member"] not in silent for row in rows)
                steps[step]["eval/success"] = sum(bool(r["success"]) for r in played) / among
        return steps

    def curves(self) -> dict[str, Curve]:
        curves = dict[str, Curve]()
        for step, metrics in (*self.metrics().items(), *self.evaluations().items()):
            for name, value in metrics.items():
                if value is not None:
                    curves.setdefault(name, {})[step] = value
        return curves


def smoothed(values: Floats, reach: int) -> Floats:
    """The mean of each value and those up to `reach` places to either side."""
    sums, places = np.append(0, np.cumsum(values)), np.arange(len(values))
    starts, ends = (places - reach).clip(min=0), (places + reach + 1).clip(max=len(values))
    return (sums[ends] - sums[starts]) / (ends - starts) if reach else values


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
