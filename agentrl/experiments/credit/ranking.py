"""Scoring estimators against Monte Carlo advantages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentrl.advantages.trajectory import EQUAL_WITHIN, Floats, is_flat

_RESAMPLES = 1000

Rows = NDArray[np.intp]


class Estimate(NamedTuple):
    """A number and its 95% interval. With a single group there is no interval."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Score:
    correlation: Estimate | None
    """None where either side is constant."""
    behind_best: Estimate | None
    """The best estimator's correlation less this one's, on the same resamples."""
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
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    # Whole groups are drawn, since their turns share a task, baselines and continuations.
    draws = np.random.default_rng(0).integers(len(members), size=(_RESAMPLES, len(members)))
    resamples = [np.concatenate([members[i] for i in draw]) for draw in draws]

    def measured(statistic: Callable[[Rows], float]) -> Floats:
        return np.array([statistic(rows) for rows in (np.arange(len(truth)), *resamples)])

    def correlation(estimate: Floats, rows: Rows) -> float:
        if is_flat(estimate[rows]) or is_flat(truth[rows]):
            return np.nan
        return float(np.corrcoef(estimate[rows], truth[rows])[0, 1])

    def agreement(estimate: Floats, rows: Rows) -> float:
        rows = rows[clear[rows]]
        return float(np.mean(signs(estimate[rows]) == signs(truth[rows]))) if len(rows) else np.nan

    def summary(values: Floats) -> Estimate | None:
        if np.isnan(values[0]):
            return None
        if len(members) < 2:
            return Estimate(float(values[0]), None, None)
        return Estimate(float(values[0]), *np.nanpercentile(values[1:], [2.5, 97.5]).tolist())

    correlations = {name: measured(partial(correlation, of)) for name, of in estimates.items()}
    order = sorted(estimates, key=lambda name: -np.nan_to_num(correlations[name][0], nan=-2))
    scores = {
        name: Score(
            correlation=summary(correlations[name]),
            behind_best=summary(correlations[order[0]] - correlations[name]),
            sign_agreement=summary(measured(partial(agreement, estimates[name]))),
        )
        for name in order
    }
    ceiling = None if is_flat(truth) else max(0, 1 - np.mean(errors**2) / truth.var(ddof=1)) ** 0.5
    return Ranking(len(truth), len(members), int(clear.sum()), ceiling, scores)


def signs(advantages: Floats) -> Floats:
    """Rounding errors have none."""
    return np.sign(advantages) * (np.abs(advantages) > EQUAL_WITHIN)
