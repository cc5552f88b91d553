"""Curves as the coordinates of an SVG chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from agentrl.advantages.trajectory import Floats
from agentrl.experiments.intervals import band, bounds_of
from agentrl.metrics.curves import Curve, smoothed

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 408, 10, 178
_MAX_POINTS = 360  # about one for each pixel

Points = list[tuple[float, float]]


class Series(NamedTuple):
    name: str
    colour: int
    seeds: Sequence[Curve]


class Tick(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Line:
    colour: int
    points: Points
    covers: int
    """How many earlier lines it mostly lies on. It is then dashed, for them to show through."""
    seeds: list[Points]
    band: Points


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    readings: dict[str, object]
    """For the page's script: the lines' names, and what each draws at each point."""


class _Drawn(NamedTuple):
    """With an entry for each of the chart's points, which is NaN where there is nothing."""

    seeds: Floats
    mean: Floats
    low: Floats
    high: Floats


def chart(metric: str, series: Sequence[Series], smoothing: int) -> Chart:
    """`smoothing` is how many steps each point is the mean of."""
    steps = np.array(sorted({step for each in series for seed in each.seeds for step in seed}))
    # A long chart's points are means of neighbouring steps, the same ones in every line.
    bins = np.arange(len(steps)) * min(len(steps), _MAX_POINTS) // len(steps)
    drawn = [
        _over_seeds(
            metric, np.array([_binned(seed, smoothing, steps, bins) for seed in each.seeds])
        )
        for each in series
    ]
    xs = _ticks(steps, MaxNLocator(6, steps=[1, 2, 5, 10], integer=True), margin=1)
    # Not the bands: that of two seeds is so wide that it would flatten every line.
    heights = np.concatenate([each.seeds.ravel() for each in drawn])
    ys = _ticks(heights[~np.isnan(heights)], MaxNLocator(4, steps=[1, 2, 5, 10]), margin=0.5)
    across = np.interp(np.bincount(bins, steps) / np.bincount(bins), xs[[0, -1]], [_LEFT, _RIGHT])

    def y_at(values: Floats) -> Floats:
        return np.asarray(np.interp(values, ys[[0, -1]], [_BOTTOM, _TOP])).round(1)

    def points(values: Floats) -> Points:
        has = ~np.isnan(values)
        return list(zip(across[has].round(1).tolist(), y_at(values[has]).tolist(), strict=True))

    lines = [
        Line(
            each.colour,
            points(own.mean),
            sum(_lies_on(y_at(own.mean), y_at(other.mean)) for other in drawn[:number]),
            list(map(points, own.seeds)) if len(own.seeds) > 1 else [],
            points(own.high) + points(own.low)[::-1],
        )
        for number, (each, own) in enumerate(zip(series, drawn, strict=True))
    ]
    spans = np.split(steps, np.flatnonzero(np.diff(bins)) + 1)
    readings: dict[str, object] = {
        "lines": [(each.name, each.colour) for each in series],
        "points": [
            (round(x, 4), _name_of(span), [_reading(own, at) for own in drawn])
            for at, (x, span) in enumerate(zip(across.tolist(), spans, strict=True))
        ],
    }
    x_places = np.interp(xs, xs[[0, -1]], [_LEFT, _RIGHT]).round(1)
    return Chart(metric, lines, _labelled(x_places, xs), _labelled(y_at(ys), ys), readings)


def _binned(curve: Curve, smoothing: int, steps: Floats, bins: NDArray[np.intp]) -> Floats:
    own = sorted(curve)
    values = smoothed(np.array([curve[step] for step in own]), smoothing // 2)
    places, size = bins[np.searchsorted(steps, own)], bins[-1] + 1
    counts = np.bincount(places, minlength=size)
    return np.bincount(places, values, size) / np.where(counts, counts, np.nan)


def _over_seeds(metric: str, seeds: Floats) -> _Drawn:
    """Of the seeds that have a point, since a sweep's later ones may have just begun."""
    mean, low, high = np.full((3, seeds.shape[1]), np.nan)
    has = ~np.isnan(seeds)
    for present in np.unique(has[:, has.any(axis=0)], axis=1).T:
        at = (present == has.T).all(axis=1)
        mean[at], *ends = band(seeds[present][:, at], bounds_of(metric))
        if present.sum() > 1:
            low[at], high[at] = ends
    return _Drawn(seeds, mean, low, high)


def _lies_on(line: Floats, other: Floats) -> bool:
    return bool(2 * (np.abs(line - other) < 0.5).sum() > (~np.isnan(other)).sum())


def _name_of(steps: Floats) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def _reading(drawn: _Drawn, at: int) -> str | None:
    if np.isnan(drawn.mean[at]):
        return None
    if len(drawn.seeds) == 1:
        return f"{drawn.mean[at]:.4g}"
    if np.isnan(drawn.low[at]):
        return f"{drawn.mean[at]:.4g} (1 seed)"
    seeds = (~np.isnan(drawn.seeds[:, at])).sum()
    return f"{drawn.mean[at]:.4g} ({drawn.low[at]:.4g} to {drawn.high[at]:.4g}, {seeds} seeds)"


def _ticks(values: Floats, locator: MaxNLocator, margin: float) -> Floats:
    low, high = float(values.min()), float(values.max())
    if np.isclose(low, high, rtol=1e-5, atol=0):
        low, high = low - margin * (low != 0), high + margin
    return np.asarray(locator.tick_values(low, high), dtype=np.float64)


def _labelled(places: Floats, values: Floats) -> list[Tick]:
    return [Tick(at, f"{value + 0:g}") for at, value in zip(places.tolist(), values, strict=True)]
