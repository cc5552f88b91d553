"""A run's metrics against what it had spent: steps, or tokens."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate

import numpy as np

from agentrl.advantages.trajectory import Floats
from agentrl.metrics.curves import curves_of, smoothed
from agentrl.store.saved_run import SavedRun

_SMOOTHED_OVER = 0.04  # of a training curve's length, to either side


class Cost(StrEnum):
    STEPS = "steps"
    SAMPLED = "sampled-tokens"
    ALL = "all-tokens"

    @property
    def unit(self) -> str:
        return "sampled and scored tokens" if self is Cost.ALL else self.replace("-", " ")


@dataclass(frozen=True)
class LearningCurve:
    """Straight between its points, and level before the first."""

    spent: Floats
    values: Floats

    def at(self, spent: float | Floats) -> Floats:
        return np.asarray(np.interp(spent, self.spent, self.values))

    def area(self, horizon: float) -> float:
        """Divided by the horizon, so that it is the curve's mean height."""
        points = self._corners(horizon)
        return float(np.trapezoid(self.at(points), points) / horizon if horizon else self.at(0))

    def spent_to(self, level: float, horizon: float) -> float | None:
        """Where it first reaches the level, if it does by the horizon."""
        values = self.at(points := self._corners(horizon))
        # A level that is a mean of equal values may lie a rounding error above them.
        if not (reached := np.flatnonzero(values >= level - 1e-12)).size:
            return None
        crossing = slice(max(reached[0] - 1, 0), reached[0] + 1)
        return float(np.interp(level, values[crossing], points[crossing]))

    def _corners(self, horizon: float) -> Floats:
        return np.concatenate([[0], self.spent[self.spent < horizon], [horizon]])


class RunCurves:
    def __init__(self, run: SavedRun) -> None:
        self.folder, self.recipe = run.folder, run.folder.stored_recipe()
        self.by_step, self.first_step = curves_of(run), run.folder.lineage().first_step
        last = max((max(curve) for curve in self.by_step.values()), default=self.first_step)
        steps = range(self.first_step + 1, last + 1)
        sampled, scored = (
            np.array([0, *accumulate(self.by_step.get(name, {}).get(step, 0) for step in steps)])
            for name in ("engine/sampled_tokens", "scorer/tokens")
        )
        self.spent: dict[Cost, Floats] = {
            Cost.STEPS: np.arange(len(sampled), dtype=np.float64),
            Cost.SAMPLED: sampled,
            Cost.ALL: sampled + scored,
        }
        """After each of its own steps, from 0. Evaluations are not charged."""

    def curve(self, metric: str, by: Cost) -> LearningCurve:
        """A training metric is a moving mean, or one lucky step would reach any level."""
        own = self.by_step[metric]
        steps = sorted(step for step in own if step >= self.first_step)
        reach = 0 if metric.startswith("eval/") else int(len(steps) * _SMOOTHED_OVER)
        values = smoothed(np.array([own[step] for step in steps]), reach)
        return LearningCurve(self.spent[by][np.array(steps) - self.first_step], values)
