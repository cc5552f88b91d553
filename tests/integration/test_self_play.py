"""A quick form of `recipes/nim/run.sh tiny`, on piles of up to eight stones."""

import shutil

import pytest
from agentrl_recipes.tiny_model import write_tiny_model
from support import command

import agentrl

GAME = {"env.options.stones": 8}


@pytest.fixture(scope="module")
def beginner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nim")
    write_tiny_model("nim", folder / "random")
    quick = {"model.path": folder / "random", "run.dir": folder / "sft", "eval.tasks": 0}
    return agentrl.sft("nim/tiny-sft", **GAME, **quick)["model"]


@pytest.fixture(scope="module")
def summary(beginner, tmp_path_factory):
    run = {"dir": tmp_path_factory.mktemp("rl"), "steps": 40}
    return agentrl.train("nim/tiny", **GAME, model={"path": beginner}, run=run)


@pytest.mark.parametrize("role", ["first", "second"])
def test_self_play_beats_a_fixed_opponent_by_better_moves(summary, role):
    before, after = (summary[when]["roles"][role] for when in ("before", "after"))
    # Even if every game that it used to forfeit had been a win.
    assert after["success"] - (before["success"] + before["metrics"]["forfeit"]) >= 0.15
    assert after["success"] >= 0.75


def test_a_local_model_plays_with_its_own_weights_and_is_never_trained(beginner, summary, tmp_path):
    expert = shutil.copytree(summary["model"], tmp_path / "expert")
    own = {"env.eval_opponent": None, "env.opponent": {"model": expert, "temperature": 0}}
    own |= GAME | {"model.path": beginner, "run.dir": tmp_path / "run", "eval.tasks": 128}
    against_the_expert = agentrl.train("nim/tiny", **own, run={"steps": 1})["before"]
    assert against_the_expert["failed"] == 0 and against_the_expert["success"] < 0.3
    trained = [ep for ep in agentrl.read_episodes(tmp_path / "run") if ep.split == "train"]
    assert [episode.role for episode in trained] == ["first", "second"] * 64
    # Between two of its own turns, the pile has also lost the opponent's stones.
    for turns in (episode.turns for episode in trained if episode.turns[1:]):
        assert int(turns[1].observation) < int(turns[0].observation) - int(turns[0].action)

    five = ["env.options.stones=5", "env.eval_opponent=null", f"env.opponent.model={expert}"]
    shown = command("play", "nim/tiny", *five, "env.opponent.temperature=0", typed="3\n")
    assert "Total reward of first -1" in shown

    shutil.copy(f"{beginner}/model.safetensors", expert)
    with pytest.raises(agentrl.InputError, match=r"env\.opponent\.model"):
        agentrl.train("nim/tiny", **own, run={"steps": 2})
