"""Runs that are drawn as one: a sweep's seeds of one setting, or else a run alone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from agentrl.errors import InputError
from agentrl.experiments.sweep.arms import folder_name, listed_settings, name_of
from agentrl.metrics.curves import Curve
from agentrl.viewer.watched_runs import WatchedRun


@dataclass(frozen=True)
class Arm:
    name: str
    label: str
    """As the sweep's own table calls it."""
    runs: list[WatchedRun]

    @property
    def colour(self) -> int:
        return self.runs[0].colour

    @property
    def finished(self) -> int:
        return sum(run.saved.folder.summary.exists() for run in self.runs)

    def lengths(self) -> list[int]:
        """The fewest and the most steps that a seed has trained, or the one number."""
        steps = [len(run.overview().curves.get("seconds", {})) for run in self.runs]
        return sorted({min(steps), max(steps)})

    def warnings(self) -> list[str]:
        return [
            f"Seed {run.seed}: {warning}" if len(self.runs) > 1 else warning
            for run in self.runs
            for warning in run.overview().warnings
        ]

    def curves(self) -> dict[str, list[Curve]]:
        """For each metric, that of each seed which has it."""
        found: dict[str, list[Curve]] = {}
        for run in self.runs:
            for metric, curve in run.overview().curves.items():
                found.setdefault(metric, []).append(curve)
        return found

    def first_and_last(self, metric: str) -> list[float]:
        """Means of each seed's own, since a budget of tokens ends them at different steps."""
        curves = [curve for curve in self.curves().get(metric, []) if curve]
        ends = (min, max)[: max(map(len, curves), default=0)]
        return [fmean(curve[end(curve)] for curve in curves) for end in ends]


def arms_of(runs: Sequence[WatchedRun], together: bool) -> list[Arm]:
    named: dict[str, list[WatchedRun]] = {}
    for run in runs:
        named.setdefault(run.arm if together else run.name, []).append(run)
    return [
        Arm(name, _label(own[0]) if together else name, sorted(own, key=lambda run: run.seed or 0))
        for name, own in named.items()
    ]


def _label(run: WatchedRun) -> str:
    folder = run.saved.folder.path.parent
    with suppress(InputError):  # the folder's name will do
        for settings in [] if run.seed is None else listed_settings(folder.parent):
            if folder_name(settings) == folder.name:
                return run.arm.removesuffix(folder.name) + name_of(settings)
    return run.arm
