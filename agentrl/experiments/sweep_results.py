"""A sweep's table and plot: means over seeds, with 95% intervals."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from agentrl.advantages.trajectory import Floats
from agentrl.experiments.tables import markdown_table
from agentrl.store import atomic
from agentrl.store.saved_run import Curve, SavedRun, smoothed

_TITLES = {
    "success": "Training success",
    "reward": "Training reward",
    "eval/success": "Evaluation success",
    "eval/reward": "Evaluation reward",
}
_SMOOTHED_OVER = 0.04  # of a training curve's length, to either side


@dataclass(frozen=True)
class Variant:
    """Runs that differ only in their seed."""

    settings: dict[str, str]
    runs: list[SavedRun]

    @cached_property
    def curves(self) -> list[dict[str, Curve]]:
        return [run.curves() for run in self.runs]

    def curves_of(self, metric: str) -> list[Curve]:
        return [curves[metric] for curves in self.curves if metric in curves]

    def scores(self) -> dict[str, list[float]]:
        """Each column of the table, for each seed."""
        columns, first = {}, self.runs[0].folder.lineage().first_step
        for metric in ("success", "reward"):
            evaluated, trained = self.curves_of(f"eval/{metric}"), self.curves_of(metric)
            columns[f"{metric} before"] = [c[first] for c in evaluated if first in c]
            columns[f"{metric} after"] = [c[max(c)] for c in evaluated if max(c) > first]
            columns[f"{metric} in training"] = [fmean(curve.values()) for curve in trained]
        return columns


def half_interval(values: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for the mean. It needs two values."""
    freedom = len(values) - 1
    # From 5 on, Cornish and Fisher's series is within 0.003 of the quantile.
    series = 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3
    quantile = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}.get(freedom, series)
    return quantile * stdev(values) / math.sqrt(len(values))


def write_results(variants: Sequence[Variant], folder: Path) -> str:
    """Writes `sweep.md`, `sweep.json` and `sweep.png`, and returns the first."""
    scores = [variant.scores() for variant in variants]
    columns = [column for column in scores[0] if any(score[column] for score in scores)]
    rows = [
        [*variant.settings.values(), str(len(variant.runs)), *(_cell(score[c]) for c in columns)]
        for variant, score in zip(variants, scores, strict=True)
    ]
    text = markdown_table([*variants[0].settings, "seeds", *columns], rows)
    text += "\n\nMeans over seeds, ± Student's 95% interval. In training: the mean of all steps.\n"
    records = [
        {"settings": variant.settings, "runs": [str(run.folder.path) for run in variant.runs]}
        | score
        for variant, score in zip(variants, scores, strict=True)
    ]
    atomic.write_text(folder / "sweep.md", text)
    atomic.write_text(folder / "sweep.json", json.dumps(records, indent=2) + "\n")
    with atomic.replacing(folder / "sweep.png") as partial:
        _plot(variants, partial)
    return text


def _cell(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.3f}" if values else ""
    return f"{fmean(values):.3f} ± {half_interval(values):.3f}"


def _plot(variants: Sequence[Variant], path: Path) -> None:
    """A line for each value of the first key, and a row of panels for each setting of the rest."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def is_curve(metric: str) -> bool:  # evaluations before and after alone are in the table
        lengths = [len(curve) for variant in variants for curve in variant.curves_of(metric)]
        return max(lengths, default=0) > (2 if metric.startswith("eval/") else 0)

    metrics = list(filter(is_curve, _TITLES))
    labels = [
        [f"{key}={value}" for key, value in each.settings.items()] or [""] for each in variants
    ]
    lines = list(dict.fromkeys(label[0] for label in labels))
    rows = list(dict.fromkeys(", ".join(label[1:]) for label in labels))
    figure = Figure((5 * len(metrics), 3.4 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), len(metrics), squeeze=False, sharey="col")
    for variant, (line, *rest) in zip(variants, labels, strict=True):
        row, colour = ", ".join(rest), f"C{lines.index(line) % 10}"
        for metric, panel in zip(metrics, panels[rows.index(row)], strict=True):
            steps, seeds = _aligned(variant.curves_of(metric), smooth="/" not in metric)
            panel.set_title("\n".join(filter(None, [_TITLES[metric], row])), parse_math=False)
            panel.set_xlabel("step")
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            if not steps:
                continue
            mean, name = seeds.mean(axis=0), line.partition("=")[2] or "mean"
            marker = "o" if len(steps) < 20 else ""
            panel.plot(steps, mean, color=colour, marker=marker, label=name.replace("$", r"\$"))
            if len(seeds) > 1:
                half = np.array([half_interval(column.tolist()) for column in seeds.T])
                panel.fill_between(steps, mean - half, mean + half, color=colour, alpha=0.13, lw=0)
    panels[0, 0].legend(title=lines[0].partition("=")[0], frameon=False)
    figure.savefig(path, format="png", dpi=90)


def _aligned(curves: Sequence[Curve], smooth: bool) -> tuple[list[int], Floats]:
    """The steps that every seed has, and each seed's values at them."""
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    reach = int(len(steps) * _SMOOTHED_OVER * smooth)
    seeds = [smoothed(np.array([curve[step] for step in steps]), reach) for curve in curves]
    return steps, np.array(seeds)
