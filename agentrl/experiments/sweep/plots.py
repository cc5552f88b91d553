"""A sweep's curves: each arm's mean over its seeds, in a band."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agentrl.advantages.trajectory import Floats
from agentrl.experiments.intervals import band, bounds_of
from agentrl.experiments.sweep.arms import labels_of
from agentrl.experiments.sweep.learning_curves import Cost
from agentrl.experiments.sweep.measures import Metric, SweepResults
from agentrl.store import atomic

_TITLES = {
    Metric.SUCCESS: "Training success",
    Metric.REWARD: "Training reward",
    Metric.EVAL_SUCCESS: "Evaluation success",
    Metric.EVAL_REWARD: "Evaluation reward",
}
_POINTS = 200
_DASHES = ("-", "--", ":", "-.")


class MeanCurve(NamedTuple):
    arm: str
    metric: Metric
    seeds: int
    spent: Floats
    mean: Floats
    low: Floats
    high: Floats


def mean_curves(results: SweepResults) -> Iterator[MeanCurve]:
    """Each goes as far as all of its seeds do."""
    for arm, runs in results.runs.items():
        for metric in _TITLES:
            curves = [r.curve(metric, results.by) for r in runs.values() if metric in r.by_step]
            if not curves:
                continue
            spent = curves[0].spent
            if not all(np.array_equal(spent, curve.spent) for curve in curves):
                first, last = max(c.spent[0] for c in curves), min(c.spent[-1] for c in curves)
                spent = np.linspace(min(first, last), last, _POINTS)
            seeds = np.array([curve.at(spent) for curve in curves])
            yield MeanCurve(arm, metric, len(curves), spent, *band(seeds, bounds_of(metric)))


def plot(results: SweepResults, curves: Sequence[MeanCurve], paths: Sequence[Path]) -> None:
    """A line for each first part of the arms' names, and a row of panels for each rest."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    def is_curve(metric: str) -> bool:  # evaluations before and after alone are in the table
        runs = (run for own in results.runs.values() for run in own.values())
        most = max(len(run.by_step.get(metric, ())) for run in runs)
        return most > (2 if metric.startswith("eval/") else 0)

    metrics = list(filter(is_curve, _TITLES)) or [results.metric]
    labels = {arm: labels_of(results.settings[arm]) for arm in results.runs}
    lines = list(dict.fromkeys(label[0] for label in labels.values()))
    rows = list(dict.fromkeys(", ".join(label[1:]) for label in labels.values()))
    is_square = (len(rows), len(metrics)) == (1, 4)  # which fits a page
    down, across = (2, 2) if is_square else (len(rows), len(metrics))
    figure = Figure((5 * across, 3.4 * down), layout="constrained")
    panels = figure.subplots(down, across, squeeze=False, sharey=False if is_square else "col")
    for row, own in zip(rows, panels.reshape(len(rows), -1), strict=True):
        handles = {}
        for metric, panel in zip(metrics, own, strict=True):
            panel.set_title("\n".join(filter(None, [_TITLES[metric], row])), parse_math=False)
            panel.set_xlabel(results.by.unit)
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            if results.by is not Cost.STEPS:
                panel.xaxis.set_major_formatter(EngFormatter(sep=""))
            for curve in curves:
                line, *rest = labels[curve.arm]
                if (curve.metric, ", ".join(rest)) != (metric, row):
                    continue
                dashes, colour = divmod(lines.index(line), 10)
                style = {"color": f"C{colour}", "marker": "o" if len(curve.spent) < 20 else ""}
                (handles[line],) = panel.plot(curve.spent, curve.mean, _DASHES[dashes % 4], **style)
                panel.fill_between(
                    curve.spent, curve.low, curve.high, color=f"C{colour}", alpha=0.13, lw=0
                )
        # The names go in afterwards: matplotlib hides one that starts with an underscore.
        legend = own[0].legend(handles.values(), ["name"] * len(handles), frameon=False)
        for text, line in zip(legend.get_texts(), handles, strict=True):
            text.set(text=line, parse_math=False)
    for path in paths:
        # Publishers refuse the Type 3 fonts that are the default.
        with atomic.replacing(path) as partial, rc_context({"pdf.fonttype": 42}):
            undated = {"CreationDate": None} if path.suffix == ".pdf" else None
            figure.savefig(partial, format=path.suffix[1:], dpi=90, metadata=undated)
        figure.set_layout_engine("none")  # it is laid out now, which is half of the work
