"""`agentrl advantages`, on episodes whose credit is a worked example."""

import json
import statistics
import subprocess
import sys

import numpy as np
import pytest
from saved_runs import add_step, start_run, written_episode, written_group
from support import command

import agentrl
from agentrl import Ending, InputError
from agentrl.experiments.credit.ranking import rank

PLAIN = "grpo(normalize=false),per_step(normalize=false)"
WHOLE, BY_TURN = PLAIN.split(",")


@pytest.fixture
def run(tmp_path):
    """In step 1, grpo gives [1, 1], [-1, -1], and per_step [1, -0.5], [-1, 0.5]."""
    run = start_run(tmp_path / "run")
    failed = written_episode([100], index=2, ending=Ending.ENV_ERROR, error="down")
    add_step(run, [*written_group([[3, 0], [0, 1]]), failed])
    add_step(run, written_group([[1], [1], [1]], step=2, group=1))
    return run


def report(run, *options):
    return json.loads(command("advantages", run, "--json", *options))


def test_the_numbers_are_those_of_the_worked_example(run):
    found = report(run, "--estimators", PLAIN, "--top", 2)
    assert [found[key] for key in ("steps", "groups", "episodes", "turns")] == [2, 2, 5, 7]
    assert found["estimators"][BY_TURN] == pytest.approx(
        {"turns_with_signal": 4 / 7, "groups_with_signal": 0.5, "mean": 0, "variance": 2.5 / 7}
    )
    assert found["state_group_sizes"] == {"2": 2, "3": 1}
    assert found["sign_agreement"][WHOLE] == {WHOLE: 1, BY_TURN: 0.5}
    disputed = [(t["index"], t["turn"], *t["advantages"].values()) for t in found["disagreements"]]
    assert disputed == [(0, 1, 1, -0.5), (1, 1, -1, 0.5)]

    text = command("advantages", run, "--estimators", PLAIN)
    assert "7 turns of 5 episodes" in text and "57.1%" in text and "-0.50" in text


def test_a_step_without_signal_has_nothing_to_agree_on(run):
    found = report(run, "--steps", "2")
    assert list(found["estimators"]) == "grpo rloo reinforce_pp per_step gigpo graph".split()
    assert found["sign_agreement"]["grpo"]["gigpo"] is None and found["disagreements"] == []


def test_recomputed_credit_is_what_a_real_run_trained_on(recipe, tmp_path):
    agentrl.train(recipe, advantage={"estimator": "reinforce_pp", "gamma": 0.5}, eval={"tasks": 0})
    trained = [t.advantage for ep in agentrl.read_episodes(tmp_path / "run") for t in ep.turns]
    (found,) = report(tmp_path / "run", "--estimators", "reinforce_pp(gamma=0.5)")[
        "estimators"
    ].values()
    assert found["variance"] == pytest.approx(statistics.pvariance(trained), rel=1e-12)
    assert found["mean"] == pytest.approx(statistics.fmean(trained), abs=1e-12)


def test_stored_values_bring_turn_gae_in(tmp_path):
    (episode,) = written_group([[1]])
    episode.turns[0].value = 0.25
    add_step(start_run(tmp_path), [episode])
    assert report(tmp_path)["estimators"]["turn_gae"]["mean"] == 0.75


def test_it_loads_no_torch(run):
    arguments = [sys.executable, "-X", "importtime", "-m", "agentrl", "advantages", run]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--estimators", "grpo,gigp"], "--estimators: .*Did you mean 'gigpo'"),
        (["--estimators", "gigpo(gama=1)"], "--estimators: gama: .*Did you mean 'gamma'"),
        (["--estimators", "gigpo(gamma=2)"], "--estimators: .*gamma"),
        (["--estimators", "grpo,"], "--estimators: .*empty"),
        (["--estimators", "turn_gae"], "needs a critic's values"),
        (["--steps", "3-9"], "has steps 1 to 2"),
        (["--steps", "2-1"], "neither a step nor a range"),
    ],
)
def test_a_bad_option_is_named(options, message, run):
    with pytest.raises(InputError, match=message):
        command("advantages", run, *options)


def test_a_bad_folder_or_file_is_named(run, tmp_path):
    with pytest.raises(InputError, match=f"Did you mean {run}"):
        command("advantages", tmp_path)
    with pytest.raises(InputError, match="no episodes yet"):
        command("advantages", start_run(tmp_path / "new"))
    (run / "episodes/000002-train.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"000002-train\.parquet is not a whole"):
        command("advantages", run)


def test_scores_equal_their_definitions():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=600)
    truth = exact + 0.5 * rng.normal(size=600)
    guesses = {"flipped": -exact, "zero": 0 * exact, "noisy": exact + rng.normal(size=600)}
    ranking = rank(guesses | {"exact": exact}, truth, np.full(600, 0.5), np.arange(600) // 6)
    assert list(ranking.scores) == ["exact", "noisy", "flipped", "zero"]
    noisy, clear = ranking.scores["noisy"], abs(truth) > 1
    assert noisy.correlation.value == pytest.approx(statistics.correlation(guesses["noisy"], truth))
    assert noisy.sign_agreement.value == pytest.approx(
        np.mean((guesses["noisy"] * truth)[clear] > 0)
    )
    assert noisy.behind_best.low > 0 and ranking.clear_turns == clear.sum()
    assert ranking.scores["zero"].correlation is None
    assert ranking.scores["zero"].sign_agreement.value == 0
    assert ranking.ceiling == pytest.approx(ranking.scores["exact"].correlation.value, abs=0.02)

    # For independent turns, Fisher's interval is the reference.
    fisher = np.tanh(np.arctanh(noisy.correlation.value) + np.array([-1.96, 1.96]) / 597**0.5)
    assert noisy.correlation[1:] == pytest.approx(fisher, abs=0.015)


def test_the_intervals_hold_with_the_four_groups_of_a_default_step():
    rng, groups, hits = np.random.default_rng(0), np.arange(64) // 16, []
    for _ in range(300):
        guess, noise = rng.normal(size=(2, 64))
        found = rank({"a": guess}, guess + noise, np.zeros(64), groups).scores["a"]
        pairs = (found.correlation, 0.5**0.5), (found.sign_agreement, 0.75)
        hits.append([of.low is None or of.low <= true <= of.high for of, true in pairs])
    assert np.mean(hits, axis=0) == pytest.approx([0.95, 0.95], abs=0.035)


@pytest.mark.parametrize("groups", [[0, 0, 0, 0], [0, 0, 1, 1]])
def test_what_rests_on_one_group_has_no_interval(groups):
    guess, truth = np.array([1.0, -1, 0, 0]), np.array([2.0, -1, 0, 0])
    found = rank({"a": guess}, truth, np.zeros(4), np.array(groups)).scores["a"]
    assert found.correlation[1:] == found.sign_agreement[1:] == (None, None)


def test_copies_of_a_turn_in_its_group_do_not_narrow_the_interval():
    guess, noise = np.random.default_rng(0).normal(size=(2, 30))
    arrays = guess, guess + noise, np.zeros(30), np.arange(30)
    once, repeated = (
        rank({"a": each[0]}, *each[1:]).scores["a"].correlation
        for each in (arrays, [np.repeat(array, 8) for array in arrays])
    )
    assert repeated == pytest.approx(once)


def test_each_member_of_a_mix_is_estimated_alone_as_in_training(tmp_path):
    run = start_run(tmp_path / "mixed")
    flat = written_group([[0], [0]], member="flat")
    add_step(run, [*flat, *written_group([[10], [30]], group=1, member="rich")])
    (found,) = report(run, "--estimators", "reinforce_pp")["estimators"].values()
    assert found["turns_with_signal"] == 0.5


def test_turns_that_are_pushed_one_way_are_no_disagreement(tmp_path):
    add_step(run := start_run(tmp_path / "run"), written_group([[0, 5], [0, 1], [0, 0.5]]))
    assert "no turns that they push in opposite ways" in command(
        "advantages", run, "--estimators", "rloo,gigpo"
    )
