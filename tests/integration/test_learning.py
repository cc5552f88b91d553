"""Tiny models that learn. Wordle has six words and two guesses here, so blind play wins a third."""

import json
import re
from pathlib import Path

import pytest
from support import command

import agentrl
from agentrl.advantages import credit, estimators

GAME = {"env.options.words": 6, "env.options.guesses": 2, "eval.tasks": 400}
CEILING = 2 / 6


@pytest.fixture(scope="module")
def imitator(tiny_model, tmp_path_factory):
    run = {"dir": tmp_path_factory.mktemp("sft"), "steps": 600}
    return agentrl.sft("wordle/tiny-sft", **GAME, model={"path": tiny_model}, run=run)


def reinforce(imitator, folder):
    run = {"dir": folder, "steps": 100}
    start = {"path": imitator["model"]}
    return agentrl.train("wordle/tiny", **GAME, model=start, trainer={"lr": 1e-3}, run=run)


def assert_learned(summary):
    assert summary["after"]["success"] >= 0.9
    assert summary["after"]["success"] - summary["before"]["success"] >= 0.2


@pytest.fixture(scope="module")
def expert(imitator, tmp_path_factory):
    return reinforce(imitator, tmp_path_factory.mktemp("rl"))


def test_rl_teaches_a_model_to_read_the_feedback(expert, tmp_path):
    assert_learned(expert)
    scrambled = {"model.path": expert["model"], "env.options.scramble_feedback": True}
    blind = agentrl.evaluate("wordle/tiny", **GAME, **scrambled, run={"dir": tmp_path})
    assert blind["success"] < CEILING + 0.08


def test_the_same_check_fails_with_the_advantages_sign_flipped(imitator, tmp_path, monkeypatch):
    def flipped(groups):
        return [[-episode for episode in group] for group in estimators.grpo(groups)]

    monkeypatch.setitem(credit.ESTIMATORS, "grpo", flipped)
    summary = reinforce(imitator, tmp_path)
    with pytest.raises(AssertionError):
        assert_learned(summary)
    assert summary["after"]["reward"] < summary["before"]["reward"]


def test_a_student_gets_most_of_the_way_to_its_teacher_with_no_reward(imitator, expert, tmp_path):
    student = agentrl.train(
        "wordle/tiny",
        **GAME,
        model={"path": imitator["model"]},
        distill={"model": expert["model"]},
        advantage={"estimator": "none"},
        rollout={"group_size": 1, "tasks_per_step": 64},
        trainer={"lr": 1e-3},
        run={"dir": tmp_path, "steps": 60},
    )
    start, end, goal = student["before"], student["after"], expert["after"]
    assert end["success"] - start["success"] >= 0.75 * (goal["success"] - start["success"])


def test_a_tiny_model_learns_a_reasoning_gym_dataset_by_the_documented_commands(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/other-environments.md").read_text()
    lines = re.findall(r"^agentrl (\S+ reasoning_gym/tiny.*)", page, re.M)
    assert len(lines) == 3
    for line in lines:
        command(*line.split())
    summary = json.loads(Path("runs/reasoning-gym-tiny/rl/summary.json").read_text())
    assert summary["after"]["success"] - summary["before"]["success"] >= 0.1  # 3 standard errors
