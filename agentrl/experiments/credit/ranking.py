"""Scoring estimators against Monte Carlo advantages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentrl.advantages.trajectory import EQUAL_WITHIN, Floats, is_flat
from agentrl.experiments.intervals import t_quantile

_NEARLY_ONE = 1 - 1e-9

Rows = NDArray[np.intp]


class Estimate(NamedTuple):
    """A number and its 95% interval. There is none unless the groups give different numbers."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Score:
    correlation: Estimate | None
    """None where either side is constant."""
    behind_best: Estimate | None
    """The best estimator's correlation less this one's."""
    sign_agreement: Estimate | None
    """On the clear turns. An advantage of 0 is a miss."""


@dataclass(frozen=True)
class Ranking:
    turns: int
    groups: int
    clear_turns: int
    """Those whose Monte Carlo advantage is more than two standard errors from 0."""
    ceiling: float | None
    """The correlation that the true advantages would reach with such noisy measurements."""
    scores: dict[str, Score]
    """The best correlation first."""


def rank(
    estimates: Mapping[str, Floats], truth: Floats, errors: Floats, groups: NDArray[np.intp]
) -> Ranking:
    """Each array has an entry for each measured turn; `errors` are standard errors."""
    clear = np.abs(truth) > 2 * errors + EQUAL_WITHIN
    # Whole groups are left out, since their turns share a task, baselines and continuations.
    subsets = [np.arange(len(truth)), *(np.flatnonzero(groups != g) for g in np.unique(groups))]

    def measured(statistic: Callable[[Rows], float]) -> Floats:
        return np.array([statistic(rows) for rows in subsets])

    def correlation(estimate: Floats, rows: Rows) -> float:
        if not len(rows) or is_flat(estimate[rows]) or is_flat(truth[rows]):
            return np.nan
        return float(np.corrcoef(estimate[rows], truth[rows])[0, 1])

    def agreement(estimate: Floats, rows: Rows) -> float:
        rows = rows[clear[rows]]
        return float(np.mean(signs(estimate[rows]) == signs(truth[rows]))) if len(rows) else np.nan

    correlations = {name: measured(partial(correlation, of)) for name, of in estimates.items()}
    order = sorted(estimates, key=lambda name: -np.nan_to_num(correlations[name][0], nan=-2))
    scores = {
        name: Score(
            correlation=_correlation(correlations[name]),
            behind_best=_jackknife(correlations[order[0]] - correlations[name], -2, 2),
            sign_agreement=_jackknife(measured(partial(agreement, estimates[name])), 0, 1),
        )
        for name in order
    }
    ceiling = None if is_flat(truth) else max(0, 1 - np.mean(errors**2) / truth.var(ddof=1)) ** 0.5
    return Ranking(len(truth), len(subsets) - 1, int(clear.sum()), ceiling, scores)


def _jackknife(values: Floats, lowest: float, highest: float) -> Estimate | None:
    """From a statistic of all turns, followed by that without each group in turn.

    A step has few groups. With the default 4, a bootstrap's 95% intervals hold about 75%.
    """
    value, rest = float(values[0]), values[1:]
    if np.isnan(value):
        return None
    if np.isnan(rest).any() or is_flat(rest):
        return Estimate(value, None, None)
    half = t_quantile(len(rest) - 1) * float((len(rest) - 1) * rest.var()) ** 0.5
    return Estimate(value, max(value - half, lowest), min(value + half, highest))


def _correlation(values: Floats) -> Estimate | None:
    """The interval is found on Fisher's scale, where a correlation's error is about normal."""
    on_scale = _jackknife(np.arctanh(values.clip(-_NEARLY_ONE, _NEARLY_ONE)), -np.inf, np.inf)
    if on_scale is None:
        return None
    low, high = (None if end is None else float(np.tanh(end)) for end in on_scale[1:])
    return Estimate(float(values[0]), low, high)


def signs(advantages: Floats) -> Floats:
    """Rounding errors have none."""
    return np.sign(advantages) * (np.abs(advantages) > EQUAL_WITHIN)
