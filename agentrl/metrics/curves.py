"""A saved run's metrics and evaluations over its steps, and the checkpoint that did best."""

from collections.abc import Collection
from statistics import fmean
from typing import NamedTuple

import numpy as np

from agentrl.advantages.trajectory import Floats
from agentrl.episode import Ending
from agentrl.errors import InputError
from agentrl.metrics.statistics import counted_rewards, reward_floors, success_rate
from agentrl.store.episode_files import read_table
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import Metrics, SavedRun

Curve = dict[int, float]
"""A metric's value at each step that has one."""


class _StoredOutcome(NamedTuple):
    member: str | None
    ending: str
    success: bool | None
    reward: float

    @property
    def failed(self) -> bool:
        return Ending(self.ending).failed


def curves_of(run: SavedRun) -> dict[str, Curve]:
    curves = dict[str, Curve]()
    for step, metrics in (*run.metrics().items(), *_evaluations(run).items()):
        for name, value in metrics.items():
            if value is not None:
                curves.setdefault(name, {})[step] = value
    return curves


def smoothed(values: Floats, reach: int) -> Floats:
    """The mean of each value and those up to `reach` places to either side."""
    sums, places = np.append(0, np.cumsum(values)), np.arange(len(values))
    starts, ends = (places - reach).clip(min=0), (places + reach + 1).clip(max=len(values))
    return (sums[ends] - sums[starts]) / (ends - starts) if reach else values


def best_step(folder: RunFolder, metric: str, unsaved: Collection[int] = ()) -> int | None:
    """The earliest of equals, among the checkpoints and the `unsaved` steps."""
    evaluations = _evaluations(SavedRun(folder))
    scores = {
        step: score
        for step in sorted({*folder.checkpoints.steps(), *unsaved})
        if (score := evaluations.get(step, {}).get(f"eval/{metric}")) is not None
    }
    return max(scores, key=scores.__getitem__, default=None)


def kept_best(folder: RunFolder) -> int:
    """The step that a user means by `best`."""
    if (metric := folder.stored_recipe().run.keep_best) is None:
        raise InputError(f"{folder} was run without run.keep_best. Name a step's number.")
    if (step := best_step(folder, metric)) is None:
        raise InputError(f"None of the checkpoints in {folder} has been evaluated.")
    return step


def _evaluations(run: SavedRun) -> dict[int, Metrics]:
    """As in `summary.json`, without reading the turns."""
    steps = dict[int, Metrics]()
    for step, path in run.files("eval").items():
        rows = read_table(path, list(_StoredOutcome._fields)).to_pylist()
        episodes = [_StoredOutcome(**row) for row in rows]
        if not all(episode.failed for episode in episodes):
            reward = fmean(counted_rewards(episodes, reward_floors(episodes)))
            steps[step] = {"eval/reward": reward, "eval/success": success_rate(episodes)}
    return steps
