"""Classes, functions and rows in a recipe, in place of names."""

from functools import partial

import numpy as np
import pytest
from plugins import Vowels
from support import command, same_weights

import agentrl
from agentrl import InputError
from agentrl.config.loading import load_recipe
from agentrl.objects import OBJECTS


def test_objects_train_as_their_names_do_and_a_stored_run_asks_for_them(recipe, tmp_path):
    class Game(Vowels):
        pass

    class Plain(agentrl.Agent):
        pass

    def centred(groups):
        totals = [np.array([episode.rewards.sum() for episode in group]) for group in groups]
        return [
            [np.full(len(ep.rewards), z) for ep, z in zip(group, own - own.mean(), strict=True)]
            for group, own in zip(groups, totals, strict=True)
        ]

    objects = {
        "env.id": Game,
        "agent.id": Plain,
        "advantage.estimator": centred,
        "loss.policy": lambda tokens: -tokens.ratio * tokens.advantages,
        "tasks": {"train": [{"n": np.int64(n)} for n in range(3)], "eval": ({"n": -1},)},
    }
    agentrl.train(recipe, **objects)
    episodes = agentrl.read_episodes(tmp_path / "run")
    assert {episode.task["n"] for episode in episodes} == {-1, 0, 1, 2}
    named = {"advantage.normalize": False, "run.dir": tmp_path / "named"}
    agentrl.train(recipe, tasks=objects["tasks"], **named)
    assert same_weights(tmp_path / "run", tmp_path / "named")

    OBJECTS.clear()  # as in another process
    with pytest.raises(InputError, match=r"given Game as a Python object.*env\.id=file\.py:Game"):
        command("ground-truth", tmp_path / "run")
    assert "of 2 turns" in command(
        "ground-truth",
        tmp_path / "run",
        *(f"env.id={recipe['env']['id']}", "agent.id=chat", "advantage.estimator=grpo"),
        *("--turns", 2, "--samples", 2),
    )
    with pytest.raises(InputError, match=r"other inputs.*\n  tasks\.train"):
        agentrl.train(recipe, **objects, **{"tasks.train": [{"n": 5}]})
    with pytest.raises(InputError, match=r"'object:centred' there, 'grpo' here\n.*Pass the same"):
        agentrl.train(recipe, **objects | {"advantage.estimator": "grpo"})
    (tmp_path / "game.py").write_text("from plugins import Vowels as Game\n")
    in_a_file = objects | {"env.id": f"{tmp_path}/game.py:Game", "run.steps": 3}
    assert agentrl.train(recipe, **in_a_file)["steps"] == 3


def test_each_object_of_a_recipe_has_a_name_of_its_own():
    first, second = (type("Game", (Vowels,), {}) for _ in range(2))
    mix = {
        name: {"env": {"id": env}} for name, env in {"a": first, "b": second, "c": Vowels}.items()
    }
    ids = [m.env.id for m in load_recipe({"model": {"path": "x"}, "mix": mix}).mix.values()]
    assert [OBJECTS[ids[0]], OBJECTS[ids[1]], ids[2]] == [first, second, "plugins:Vowels"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.id": Vowels()}, "Pass the class Vowels"),
        ({"env": Vowels}, "env: a class or a function goes in env.id"),
        ({"tasks.train": [{"a": 1}, "b"]}, "row 2: expected a dict"),
        ({"tasks.train": [{"a": object()}]}, "row 1: a row holds JSON data"),
        ({"env": {"id": type("Game", (Vowels,), {}), "runs_in": "process"}}, "runs_in=thread"),
    ],
)
def test_what_cannot_stand_for_a_name_is_refused(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        agentrl.train(recipe, **overrides)


def test_a_partials_arguments_are_part_of_its_name():
    def name(scale):
        return load_recipe({"model": {"path": "x"}, "env": {"id": partial(Vowels, scale)}}).env.id

    assert name(1) == name(1) != name(-1)
