"""The files that hold a sweep's results."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from agentrl.experiments.sweep.learning_curves import Cost
from agentrl.experiments.sweep.markdown import sweep_markdown
from agentrl.experiments.sweep.measures import SweepResults
from agentrl.experiments.sweep.plots import MeanCurve, mean_curves, plot
from agentrl.experiments.tables import csv_table
from agentrl.store import atomic

_PLOTS = ("sweep.png", "sweep.pdf")
FILES = ("sweep.md", "sweep.json", "sweep.csv", "sweep-runs.csv", "sweep-curves.csv", *_PLOTS)


def write_results(results: SweepResults, folder: Path) -> str:
    """Returns the Markdown."""
    curves = list(mean_curves(results))
    texts = {
        "sweep.md": sweep_markdown(results),
        "sweep.json": json.dumps(list(_records(results)), indent=2) + "\n",
        "sweep.csv": _means(results),
        "sweep-runs.csv": _runs(results),
        "sweep-curves.csv": _curves(results, curves),
    }
    for name, text in texts.items():
        atomic.write_text(folder / name, text)
    plot(results, curves, [folder / name for name in _PLOTS])
    return texts["sweep.md"]


def _records(results: SweepResults) -> Iterator[dict[str, Any]]:
    for arm, runs in results.runs.items():
        yield {
            "arm": arm,
            "settings": results.settings[arm],
            "seeds": list(runs),
            "runs": [str(run.folder.path) for run in runs.values()],
        } | {
            each.name: [each.values[arm].get(seed) for seed in runs if each.values[arm]]
            for each in results.measures
        }


def _means(results: SweepResults) -> str:
    scopes: dict[str, tuple[object, ...]] = dict.fromkeys(
        results.compared, (results.metric, results.by, results.horizon)
    )
    for level in results.levels:
        scope = results.metric, results.tokens, results.token_horizon
        scopes |= {level.reached.name: scope, level.tokens.name: scope}
    header = ["arm", "measure", "metric", "by", "horizon", "seeds", "mean", "low", "high"]
    header += ["baseline", "pairs", "difference", "difference_low", "difference_high"]
    rows = []
    for each in results.measures:
        for arm in (arm for arm in results.runs if each.values[arm]):
            own = [arm, each.name, *scopes.get(each.name, [None] * 3), *(each.mean(arm) or ())]
            rows.append(
                [*own, results.baseline, *(each.difference(arm, results.baseline) or [None] * 4)]
            )
    return csv_table(header, rows)


def _runs(results: SweepResults) -> str:
    measures = [each for each in results.measures if any(each.values.values())]
    rows = [
        [arm, seed, *(int(run.spent[by][-1]) for by in Cost)]
        + [each.values[arm].get(seed) for each in measures]
        for arm, runs in results.runs.items()
        for seed, run in runs.items()
    ]
    return csv_table(["arm", "seed", *Cost, *(each.name for each in measures)], rows)


def _curves(results: SweepResults, curves: Sequence[MeanCurve]) -> str:
    rows = (
        [curve.arm, curve.metric, curve.seeds, spent, mean]
        + (interval if curve.seeds > 1 else [None, None])
        for curve in curves
        for spent, mean, *interval in zip(*(column.tolist() for column in curve[3:]), strict=True)
    )
    return csv_table(["arm", "metric", "seeds", results.by, "mean", "low", "high"], rows)
