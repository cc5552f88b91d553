"""Nim, and `check-env` and `play` on an environment with roles."""

import sys
from functools import cache

import numpy as np
import pytest
from agentrl_envs.nim import Nim
from support import command

import agentrl


@cache
def mover_wins(pile):
    return any(not mover_wins(pile - taken) for taken in (1, 2, 3) if taken <= pile)


def test_perfect_teachers_end_as_the_game_tree_says():
    for seed in range(30):
        env, is_over = Nim(rules=False), False
        pile = int(env.reset(seed=seed)[0])
        while not is_over:
            _, rewards, is_over, _, _ = env.step(env.demonstrate(1, np.random.default_rng(seed)))
        assert rewards["first"] == -rewards["second"] == (1 if mover_wins(pile) else -1)


@pytest.mark.parametrize("foul", ["", "0", "4", "1 2", "3"])
def test_an_illegal_move_loses(foul):
    (env := Nim(stones=5)).reset(seed=0)
    env.step("3")
    _, rewards, is_over, _, info = env.step(foul)
    assert (rewards, is_over, info["metrics"]) == ({"first": 1, "second": -1}, True, {"forfeit": 1})


def test_check_env_looks_at_each_role_of_the_policy(tiny_model):
    shown = command("check-env", "nim/tiny", "--tokenizer", tiny_model)
    assert "nim as first passes" in shown and "nim as second passes" in shown
    assert "skipped" not in shown
    assert "as first" not in command("check-env", "nim", "env.players.first.skill=0.5")


class PaysTheSecondForSilence(Nim):
    def step(self, action):
        if not action and self._moves % 2:
            return "", {"second": 0.5}, True, False, {}
        return super().step(action)


def test_it_finds_an_exploit_that_only_one_role_has():
    with pytest.raises(AssertionError, match=r"(?s)Silence earns 0\.5.*as second fails") as found:
        agentrl.check_env(PaysTheSecondForSilence)
    assert "as first" not in str(found.value)


class Picky(Nim):
    demonstrate = agentrl.Env.demonstrate

    def step(self, action):
        return super().step(action.removeprefix("I take ") if "I take " in action else "")


def test_a_role_that_made_up_moves_never_reach_is_said_to_be_unchecked():
    shown = command("check-env", f"{__file__}:Picky")
    assert "skipped contract: The other roles' made-up moves end the game before second" in shown


def test_a_person_plays_both_roles_or_one_against_the_opponent():
    shown = command("play", "nim", "env.options.stones=5", typed="3\n2\n")
    assert "Total reward of first -1" in shown and "Total reward of second 1" in shown
    against = ["env.options.stones=5", "env.opponent.skill=1", "run.seed=1"]
    shown = command("play", "nim", *against, typed="1\n")
    assert "Total reward of second -1" in shown and "first:" not in shown


def test_roles_work_in_a_mix_in_another_python_and_in_sft(recipe):
    nim = {"id": "agentrl_envs.nim:Nim", "options": {"rules": False}}
    nim |= {"runs_in": "process", "workers": 1, "python": sys.executable}
    mix = {"duel": {"env": nim | {"opponent": {"skill": 0}}}, "walk": {"env": {"id": "errand"}}}
    mix["walk"]["env"]["options"] = {"rules": False}
    limits = {"max_turn_tokens": 8, "max_turns": 10}
    with agentrl.Session(recipe, "sft", env=None, mix=mix, rollout=limits) as session:
        line = session.update(session.rollout())
        result = session.evaluate()
    assert line["mix/duel/roles/first/episodes"] == line["mix/duel/roles/second/episodes"] > 0
    assert list(result["roles"]) == ["duel/first", "duel/second"]
