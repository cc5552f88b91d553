import json
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from support import command, same_weights, write_lines

import agentrl
from agentrl import Ending, Episode
from agentrl.metrics.statistics import evaluation_of


def episodes_of(*tasks, source=None):
    """From a string for each task: a Win, a Loss or a Failure for each episode."""
    return [
        Episode(
            env_id="test",
            seed=0,
            split="eval",
            step=0,
            group=hash((source, group)),
            source=source,
            success=result != "L",
            ending=Ending.ENV_TIMEOUT if result == "F" else Ending.TERMINATED,
        )
        for group, results in enumerate(tasks)
        for result in results
    ]


def test_avg_and_pass_at_k_overall_and_for_each_source():
    result = evaluation_of(
        episodes_of("WWWL", "LLLF", source="a") + episodes_of("LWLL", source="b")
    )
    assert (result["tasks"], result["success"], result["pass_at_k"]) == (3, 4 / 12, 2 / 3)
    a, b = result["sources"].values()
    assert (a["success"], a["pass_at_k"], a["failed"], b["success"]) == (3 / 8, 0.5, 1, 0.25)


@pytest.mark.parametrize(("wins", "tasks"), [(81, 263), (0, 20), (29, 29)])
def test_the_interval_holds_the_shares_that_a_score_test_accepts(wins, tasks):
    low, high = evaluation_of(episodes_of(*"W" * wins, *"L" * (tasks - wins)))["success_interval"]
    shares = [n / 10_000 for n in range(10_001)]
    accepted = [p for p in shares if (wins / tasks - p) ** 2 <= 1.96**2 * p * (1 - p) / tasks]
    assert [low, high] == pytest.approx([accepted[0], accepted[-1]], abs=2e-4)


def test_repeating_a_task_does_not_narrow_the_interval():
    once, often = (evaluation_of(episodes_of("W" * k, "L" * k)) for k in (1, 16))
    assert once["success_interval"] == often["success_interval"]


def test_pass_at_k_and_pass_hat_k_are_means_over_every_choice_of_k_episodes():
    tasks = ["WWLWF", "LLLLL", "WWWWW", "LWLLFWW", "WLLLL", "LLLLW"]
    rows = evaluation_of(episodes_of(*tasks))["by_k"]
    assert [row["k"] for row in rows] == [1, 2, 3, 4, 5]
    for row in rows:
        for name, rule in (("pass_at_k", any), ("pass_hat_k", all)):
            choices = [combinations([result == "W" for result in t], row["k"]) for t in tasks]
            assert row[name] == pytest.approx(fmean(fmean(map(rule, of)) for of in choices))
            low, high = row[f"{name}_interval"]
            assert 0 <= low <= row[name] <= high <= 1


def test_the_intervals_by_k_cover_the_truth_when_tasks_differ():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        wins = rng.binomial(3, rng.random(20))  # so pass^k is 1 / (k + 1)
        for row in evaluation_of(episodes_of(*("W" * n + "L" * (3 - n) for n in wins)))["by_k"]:
            (a, b), (c, d) = row["pass_at_k_interval"], row["pass_hat_k_interval"]
            covered.append([a <= 1 - 1 / (row["k"] + 1) <= b, c <= 1 / (row["k"] + 1) <= d])
    assert np.reshape(covered, (200, 6)).mean(axis=0).min() > 0.92


def test_tasks_that_report_no_success_count_in_no_pass_rate():
    silent = [replace(ep, member="b", success=None) for ep in episodes_of("LL", "LL")]
    mixed, alone = evaluation_of(episodes_of("WL") + silent), evaluation_of(episodes_of("WL"))
    assert all(mixed[key] == alone[key] for key in ("pass_at_k", "by_k", "success_interval"))
    assert mixed["mix"]["b"]["by_k"] == []


def test_a_script_finds_the_results_in_the_file_that_it_names(recipe, tmp_path):
    (source := tmp_path / "r.yaml").write_text(json.dumps(recipe))
    said = command("eval", source, "eval.samples=3", "--to", target := tmp_path / "out.json")
    assert target.read_text() == (tmp_path / "run/evals/1/summary.json").read_text()
    assert f"pass^3 {json.loads(target.read_text())['by_k'][2]['pass_hat_k']:.2f} (" in said
    for name, message in (("out.json", "exists already"), ("out.csv", "Name a .json")):
        with pytest.raises(agentrl.InputError, match=message):
            command("eval", source, "--to", tmp_path / name)


def test_evaluating_at_intervals_with_its_own_settings_leaves_training_alone(recipe, tmp_path):
    rows = [{"data_source": name} for name in "aab"]
    recipe |= {"tasks": {"eval": write_lines(tmp_path / "e.jsonl", rows)}}
    own = {"every": 2, "samples": 2, "top_k": 1, "max_turn_tokens": 2}
    summary = agentrl.train(recipe, eval=own, run={"steps": 5})
    assert [scores["episodes"] for scores in summary["after"]["sources"].values()] == [4, 2]
    episodes = [ep for ep in agentrl.read_episodes(tmp_path / "run") if ep.split == "eval"]
    assert [episode.step for episode in episodes[::6]] == [0, 2, 4, 5]
    assert max(len(turn.sampled_ids) for episode in episodes for turn in episode.turns) == 2
    assert episodes[0].turns[0].sampled_ids == episodes[1].turns[0].sampled_ids
    agentrl.train(recipe, eval={"tasks": 0}, run={"steps": 5, "dir": tmp_path / "unwatched"})
    assert same_weights(tmp_path / "run", tmp_path / "unwatched")
