"""Means over seeds, with Student's 95% intervals, cut to the values that a metric can take."""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from agentrl.advantages.trajectory import Floats

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
_SHARE = re.compile(
    r"(eval/)?(mix/[^/]+/)?(roles/[^/]+/)?(success|replies_cut|malformed_calls|clip_fraction)"
)


class Mean(NamedTuple):
    seeds: int
    mean: float
    low: float | None
    """One seed gives no interval."""
    high: float | None


def bounds_of(metric: str) -> Bounds:
    """An environment's and a scorer's own metrics may be anything, whatever they are called."""
    return (0.0, 1.0) if _SHARE.fullmatch(metric) else UNBOUNDED


def mean_of(values: Sequence[float], bounds: Bounds = UNBOUNDED) -> Mean | None:
    if len(values) < 2:
        return Mean(1, values[0], None, None) if values else None
    mean, half = fmean(values), t_quantile(len(values) - 1) * stdev(values) / len(values) ** 0.5
    return Mean(len(values), mean, max(mean - half, bounds[0]), min(mean + half, bounds[1]))


def paired_difference(
    own: Mapping[int, float], baseline: Mapping[int, float], bounds: Bounds = UNBOUNDED
) -> Mean | None:
    """Over the seeds that both have."""
    widest = bounds[1] - bounds[0]
    return mean_of([own[s] - baseline[s] for s in own if s in baseline], (-widest, widest))


def band(seeds: Floats, bounds: Bounds = UNBOUNDED) -> tuple[Floats, Floats, Floats]:
    """The mean, low and high of each column, from a row for each seed. One row has no width."""
    mean, count = seeds.mean(axis=0), len(seeds)
    half = t_quantile(count - 1) * seeds.std(axis=0, ddof=1) / count**0.5 if count > 1 else 0
    return mean, np.clip(mean - half, *bounds), np.clip(mean + half, *bounds)


def t_quantile(freedom: int) -> float:
    """Half the width of a 95% interval, in standard errors."""
    # From 5 on, Cornish and Fisher's series is within 0.003 of it.
    series = 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3
    return {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}.get(freedom, series)
