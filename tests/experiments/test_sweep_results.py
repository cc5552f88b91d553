"""What a sweep reports, on made-up runs whose answers are known."""

import csv
import json
import statistics

import numpy as np
import pytest
from made_up_sweeps import write_run

from agentrl import InputError
from agentrl.experiments.intervals import band, bounds_of, mean_of
from agentrl.experiments.sweep.arms import arms_in
from agentrl.experiments.sweep.learning_curves import Cost, LearningCurve
from agentrl.experiments.sweep.markdown import sweep_markdown
from agentrl.experiments.sweep.measures import Metric, ReportOptions, measure
from agentrl.experiments.sweep.results import write_results

BUDGET = {"run.sampled_tokens": 200}
ODD = "=_a|*b*$x^$<i>"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`fast` takes twice the steps for its budget, and lacks seed 2."""
    root = tmp_path_factory.mktemp("sweep")
    for seed, wins in enumerate([(0, 2, 4), (0, 4, 8), (0, 1, 1)]):
        write_run(root, "slow", seed, wins, **BUDGET)
    own = BUDGET | {"trainer.lr": 0.25}
    write_run(root, "fast", 0, (0, 5, 10, 10, 10), sampled=50, scored=150, **own)
    write_run(root, "fast", 1, (0, 2, 4, 8, 9), sampled=55, scored=145, **own)
    write_run(root, "fast", 2, (0, 9), finished=False, **own)
    write_run(root, ODD, 7, (0, 0, 1), **BUDGET)
    return root


def test_arms_with_a_budget_are_compared_at_equal_tokens_seed_by_seed(root):
    results = measure(arms_in(root), ReportOptions())
    assert (results.baseline, results.by, results.horizon) == ("slow", Cost.SAMPLED, 200)
    end, at_horizon, area = results.compared.values()
    assert end.values["fast"] == {0: 1.0, 1: 0.9}
    assert at_horizon.values["fast"][1] == pytest.approx(0.8 + 0.1 * 35 / 55)
    assert area.values["slow"] == pytest.approx({0: 0.2, 1: 0.4, 2: 0.075})
    assert area.values["fast"][0] == pytest.approx(0.75)
    assert end.difference("fast", "slow") == pytest.approx((2, (0.6 + 0.1) / 2, -1, 1))
    assert end.mean("fast") == pytest.approx((2, 0.95, 0.95 - 12.706 * 0.05, 1))
    assert end.difference(ODD, "slow") is None

    charged = measure(arms_in(root), ReportOptions(by=Cost.ALL))
    assert charged.compared["at horizon"].values["fast"] == {0: 0.5, 1: 0.2}
    by_steps = measure(arms_in(root), ReportOptions("fast", Metric.SUCCESS, Cost.STEPS))
    assert (by_steps.horizon, by_steps.tokens, by_steps.baseline) == (2, Cost.SAMPLED, "fast")
    with pytest.raises(InputError, match=r"has no reward.*eval/success"):
        measure(arms_in(root), ReportOptions(metric=Metric.REWARD))


def test_a_run_that_misses_a_level_is_neither_dropped_nor_taken_to_reach_it(root):
    results = measure(arms_in(root), ReportOptions(levels=[0.3, 0.6, 0.9]))
    low, high, late = results.levels
    assert low.tokens.values["slow"] == pytest.approx({0: 150, 1: 75, 2: 200})
    assert low.median("slow") == pytest.approx(150)
    assert high.reached.values["slow"] == {0: 0, 1: 1, 2: 0} and high.median("slow") is None
    assert late.reached.values["fast"] == {0: 1, 1: 0}  # seed 1 gets there, but past the budget
    assert "| 1 of 3  | not reached |" in sweep_markdown(results)
    defaults = [each.level for each in measure(arms_in(root), ReportOptions()).levels]
    assert defaults == pytest.approx([1.3 / 6, 1.3 / 3])


def test_the_files_agree_stay_in_bounds_and_keep_names_as_text(root, tmp_path):
    text = write_results(measure(arms_in(root), ReportOptions()), tmp_path)
    assert "unfinished: fast (seed 2)" in text and "trainer.lr=0.25" in text
    assert "+0.350 (-1.000 to +1.000), pairs: 2" in text and "no seed in common" in text
    assert r"| =\_a\|\*b\*\$x^\$\<i> |" in text

    def rows(name):
        return list(csv.DictReader((tmp_path / name).read_text().splitlines()))

    means = {(row["arm"], row["measure"]): row for row in rows("sweep.csv")}
    assert float(means["fast", "end"]["difference"]) == pytest.approx(0.35)
    assert means[f"'{ODD}", "end"]["low"] == ""
    areas = [float(row["area"]) for row in rows("sweep-runs.csv") if row["arm"] == "slow"]
    assert areas == json.loads((tmp_path / "sweep.json").read_text())[0]["area"]
    assert float(means["slow", "area"]["mean"]) == pytest.approx(statistics.fmean(areas))
    bands = [row for row in rows("sweep-curves.csv") if row["low"]]
    assert min(float(r["low"]) for r in bands) == 0 and max(float(r["high"]) for r in bands) == 1
    assert (tmp_path / "sweep.pdf").read_bytes().startswith(b"%PDF")


def test_area_and_level_are_those_of_a_fine_grid():
    rng, grid = np.random.default_rng(0), np.linspace(0, 9, 90_001)
    for _ in range(20):
        curve = LearningCurve(rng.uniform(1, 2, 10).cumsum(), rng.random(10))
        heights = np.interp(grid, curve.spent, curve.values)
        assert curve.area(9) == pytest.approx(heights.mean(), abs=1e-4)
        above = grid[heights >= 0.8]
        assert curve.spent_to(0.8, 9) == (pytest.approx(above[0], abs=1e-3) if above.size else None)


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 6, 12])
def test_intervals_cover_the_true_mean_95_times_in_100(seeds):
    samples = np.random.default_rng(0).normal(size=(seeds, 40_000))
    mean, low, high = band(samples)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.004)
    assert mean_of(samples[:, 0].tolist())[1:] == pytest.approx((mean[0], low[0], high[0]))


def test_only_agentrls_own_shares_are_bounded():
    shares = "success", "eval/success", "mix/a/success", "roles/x/success", "mix/a/roles/x/success"
    assert set(map(bounds_of, shares)) == {(0, 1)}
    assert all(bounds_of(n)[1] == np.inf for n in ("reward", "env/success", "mix/a/env/success"))


def test_an_older_folder_has_the_arms_of_all_its_commands(tmp_path):
    for name in ("trainer.lr=1", "trainer.lr=2"):
        write_run(tmp_path, "new", 0, (0,)).parent.rename(tmp_path / name)
    (tmp_path / "sweep-arms.json").unlink()
    (tmp_path / "sweep.json").write_text('[{"settings": {"trainer.lr": "2"}, "runs": []}]')
    assert [arm.name for arm in arms_in(tmp_path)] == ["trainer.lr=2", "trainer.lr=1"]
    (tmp_path / "sweep.json").write_text('[{"settings"')
    with pytest.raises(InputError, match=r"sweep\.json is not a sweep's list of arms"):
        arms_in(tmp_path)
