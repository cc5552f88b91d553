"""Curves as the coordinates of an SVG chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from agentrl.advantages.trajectory import Floats
from agentrl.store.saved_run import Curve, smoothed

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 408, 10, 178
_MAX_POINTS = 360  # about one for each pixel


class Series(NamedTuple):
    name: str
    colour: int
    curve: Curve


class Tick(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Line:
    title: str
    colour: int
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    metric: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def chart(metric: str, series: Sequence[Series], smoothing: int) -> Chart:
    """`smoothing` is how many steps each point is the mean of."""
    drawn = [_thinned(each.curve, smoothing) for each in series]
    steps = np.concatenate([list(each.curve) for each in series])
    xs = _ticks(steps, MaxNLocator(6, steps=[1, 2, 5, 10], integer=True), margin=1)
    ys = _ticks(np.concatenate([y for _, y in drawn]), MaxNLocator(4, steps=[1, 2, 5, 10]), 0.5)

    def x_at(values: Floats) -> list[float]:
        return list(np.interp(values, xs[[0, -1]], [_LEFT, _RIGHT]).round(1).tolist())

    def y_at(values: Floats) -> list[float]:
        return list(np.interp(values, ys[[0, -1]], [_BOTTOM, _TOP]).round(1).tolist())

    lines = [
        Line(
            f"{name}: {curve[max(curve)]:.4g} at step {max(curve)}",
            colour,
            list(zip(x_at(x), y_at(y), strict=True)),
        )
        for (name, colour, curve), (x, y) in zip(series, drawn, strict=True)
    ]
    return Chart(metric, lines, _labelled(x_at(xs), xs), _labelled(y_at(ys), ys))


def _thinned(curve: Curve, smoothing: int) -> tuple[Floats, Floats]:
    """A long curve's points are means of neighbouring steps."""
    steps = np.array(sorted(curve), dtype=np.float64)
    values = smoothed(np.array([curve[int(step)] for step in steps]), smoothing // 2)
    bins = np.arange(len(steps)) * min(len(steps), _MAX_POINTS) // len(steps)
    counts = np.bincount(bins)
    return np.bincount(bins, steps) / counts, np.bincount(bins, values) / counts


def _ticks(values: Floats, locator: MaxNLocator, margin: float) -> Floats:
    low, high = float(values.min()), float(values.max())
    if np.isclose(low, high, rtol=1e-5, atol=0):
        low, high = low - margin * (low != 0), high + margin
    return np.asarray(locator.tick_values(low, high), dtype=np.float64)


def _labelled(places: Sequence[float], values: Floats) -> list[Tick]:
    return [Tick(at, f"{value + 0:g}") for at, value in zip(places, values, strict=True)]
