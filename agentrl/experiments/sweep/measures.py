"""What is measured on each of a sweep's runs, so that its arms can be compared."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from statistics import fmean, median

from agentrl.errors import InputError
from agentrl.experiments.intervals import Bounds, Mean, bounds_of, mean_of, paired_difference
from agentrl.experiments.sweep.arms import Arm, Settings
from agentrl.experiments.sweep.learning_curves import Cost, RunCurves

Runs = dict[str, dict[int, RunCurves]]
"""By arm and seed."""


class Metric(StrEnum):
    """In the order of preference."""

    EVAL_SUCCESS = "eval/success"
    EVAL_REWARD = "eval/reward"
    SUCCESS = "success"
    REWARD = "reward"


@dataclass(frozen=True)
class ReportOptions:
    """How to compare the arms. It changes no run."""

    baseline: str | None = None
    metric: Metric | None = None
    by: Cost | None = None
    levels: Sequence[float] = ()

    def __post_init__(self) -> None:
        low, high = bounds_of(self.metric or "")
        for level in self.levels:
            if not (math.isfinite(level) and low <= level <= high):
                raise InputError(f"--level: {self.metric or 'a metric'} cannot be {level}.")


@dataclass(frozen=True)
class Measure:
    name: str
    bounds: Bounds
    values: dict[str, dict[int, float]]
    """By arm and seed."""

    def mean(self, arm: str) -> Mean | None:
        return mean_of(list(self.values[arm].values()), self.bounds)

    def difference(self, arm: str, baseline: str) -> Mean | None:
        own, other = self.values[arm], self.values[baseline]
        return None if arm == baseline else paired_difference(own, other, self.bounds)


@dataclass(frozen=True)
class Level:
    level: float
    reached: Measure
    tokens: Measure
    """A run that does not reach it counts with the horizon, which is less than it would need."""

    def median(self, arm: str) -> float | None:
        """None unless more than half of the runs reach it."""
        tokens, reached = self.tokens.values[arm], self.reached.values[arm]
        found = median(tokens[seed] if reached[seed] else math.inf for seed in tokens)
        return found if found < math.inf else None


@dataclass(frozen=True)
class SweepResults:
    runs: Runs
    settings: dict[str, Settings]
    unfinished: list[str]
    baseline: str
    metric: Metric
    by: Cost
    horizon: float
    tokens: Cost
    """What the levels are counted in."""
    token_horizon: float
    overview: list[Measure]
    compared: dict[str, Measure]
    levels: list[Level]

    @property
    def measures(self) -> list[Measure]:
        of_levels = (each for level in self.levels for each in (level.reached, level.tokens))
        return [*self.overview, *self.compared.values(), *of_levels]


def measure(arms: Sequence[Arm], options: ReportOptions) -> SweepResults | None:
    """Of the finished runs, if there are any."""
    runs, unfinished = Runs(), []
    for arm in arms:
        for seed, run in arm.runs.items():
            if run.folder.stored_summary() is None:
                unfinished.append(f"{arm.name} (seed {seed})")
            else:
                runs.setdefault(arm.name, {})[seed] = RunCurves(run)
    if not (every := [run for own in runs.values() for run in own.values()]):
        return None
    # The table names its baseline, and a run of it that failed is reported too.
    baseline = options.baseline if options.baseline in runs else next(iter(runs))
    metric, has_budget = _metric(every, options), all(r.recipe.run.sampled_tokens for r in every)
    by = options.by or (Cost.SAMPLED if has_budget else Cost.STEPS)
    tokens = Cost.SAMPLED if by is Cost.STEPS else by
    horizon, token_horizon = _horizon(every, by), _horizon(every, tokens)

    of = partial(_measure, runs, bounds_of(metric))
    compared = [of("end", lambda run: float(run.curve(metric, by).values[-1]))]
    if any(run.spent[by][-1] > horizon for run in every):
        compared.append(of("at horizon", lambda run: float(run.curve(metric, by).at(horizon))))
    compared.append(of("area", lambda run: run.curve(metric, by).area(horizon)))

    curves = [run.curve(metric, tokens) for run in runs[baseline].values()]
    start, end = (fmean(float(curve.at(x)) for curve in curves) for x in (0, token_horizon))
    levels = options.levels or ([(start + end) / 2, end] if end > start else [])
    return SweepResults(
        runs=runs,
        settings={arm.name: arm.settings for arm in arms},
        unfinished=unfinished,
        baseline=baseline,
        metric=metric,
        by=by,
        horizon=horizon,
        tokens=tokens,
        token_horizon=token_horizon,
        overview=list(_overview(runs)),
        compared={each.name: each for each in compared},
        levels=[_level(runs, each, metric, tokens, token_horizon) for each in sorted(set(levels))],
    )


def _metric(runs: Sequence[RunCurves], options: ReportOptions) -> Metric:
    shared = [metric for metric in Metric if all(metric in run.by_step for run in runs)]
    if (metric := options.metric or next(iter(shared), Metric.REWARD)) not in shared:
        lacking = next(run.folder for run in runs if metric not in run.by_step)
        raise InputError(
            f"--metric: {lacking} has no {metric}. The runs are kept, and all of them have: "
            f"{', '.join(shared) or 'none'}."
        )
    return metric


def _horizon(runs: Sequence[RunCurves], by: Cost) -> float:
    """The most that every run spent. A run passes its budget by a part of a step."""
    budgets = [run.recipe.run.sampled_tokens or math.inf for run in runs if by is Cost.SAMPLED]
    return float(min([*budgets, *(run.spent[by][-1] for run in runs)]))


def _measure(
    runs: Runs, bounds: Bounds, name: str, of: Callable[[RunCurves], float | None]
) -> Measure:
    values = {
        arm: {seed: value for seed, run in own.items() if (value := of(run)) is not None}
        for arm, own in runs.items()
    }
    return Measure(name, bounds, values)


def _overview(runs: Runs) -> Iterator[Measure]:
    def before(metric: str, run: RunCurves) -> float | None:
        return run.by_step.get(f"eval/{metric}", {}).get(run.first_step)

    def after(metric: str, run: RunCurves) -> float | None:
        curve = run.by_step.get(f"eval/{metric}", {})
        return curve[max(curve)] if max(curve, default=0) > run.first_step else None

    def in_training(metric: str, run: RunCurves) -> float | None:
        return fmean(run.by_step[metric].values()) if metric in run.by_step else None

    for metric in ("success", "reward"):
        for name, of in {"before": before, "after": after, "in training": in_training}.items():
            yield _measure(runs, bounds_of(metric), f"{metric} {name}", partial(of, metric))


def _level(runs: Runs, level: float, metric: Metric, by: Cost, horizon: float) -> Level:
    def spent(run: RunCurves) -> float | None:
        return run.curve(metric, by).spent_to(level, horizon)

    def capped(run: RunCurves) -> float:
        return horizon if (found := spent(run)) is None else found

    reached = _measure(runs, (0, 1), f"reached {level:g}", lambda r: float(spent(r) is not None))
    return Level(level, reached, _measure(runs, (0, horizon), f"tokens to {level:g}", capped))
