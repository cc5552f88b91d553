"""Other people's Gymnasium environments. Gymnasium itself is the oracle."""

from io import StringIO

import gymnasium
import numpy as np
import pytest
from agentrl_envs.gym import Gym
from gymnasium.envs.registration import EnvSpec
from support import read_metrics

import agentrl

CLIFF = "CliffWalking-v1" if "CliffWalking-v1" in gymnasium.registry else "CliffWalking-v0"
MOVES = {
    "FrozenLake-v1": ["left", "down", "right", "up"],
    "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3": (
        "south north east west pickup dropoff".split()
    ),
    CLIFF: ["up", "right", "down", "left"],
}


class Echo(gymnasium.Env):
    """Knows nothing of AgentRL, and relies on its registered time limit."""

    action_space = observation_space = gymnasium.spaces.Text(100)

    def __init__(self, wanted):
        self.wanted = wanted

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "Speak.", {}

    def step(self, action):
        score = np.float32(len(set(action)) / self.wanted)
        return "More.", score, np.False_, False, {"is_success": score >= 1}


gymnasium.register("tests/Echo-v0", Echo, max_episode_steps=2, kwargs={"wanted": 4})


class Toll(gymnasium.Env):
    """Each move costs 5, and no transition table says so."""

    action_space = observation_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.metadata = {"render_modes": ["ansi"]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, -5.0, False, False, {}

    def render(self):
        return "A road."


gymnasium.register("tests/Toll-v0", Toll, max_episode_steps=16)


@pytest.mark.parametrize("id", MOVES)
def test_the_wrapper_plays_the_same_game_as_gymnasium(id):
    rng, boards = np.random.default_rng(0), {}
    for seed in range(5):
        ours, theirs, over, turns = Gym(id=id), gymnasium.make(id), False, 0
        assert ours.reset(seed=seed)[1]["state"] == theirs.reset(seed=seed)[0]
        while not over and (turns := turns + 1) < 300:
            move = int(rng.integers(len(MOVES[id])))
            board, *got, info = ours.step(f"Not {MOVES[id][0]}. I go {MOVES[id][move].upper()}!")
            state, *expected, _ = theirs.step(move)
            assert (got, info["state"]) == (expected, state)
            # The text alone tells the state.
            assert "\x1b" not in board and boards.setdefault(board, state) == state
            over = got[1] or got[2]


def test_frozen_lake_is_won_and_a_reply_with_no_move_costs_a_turn():
    env = Gym(options={"is_slippery": False, "max_episode_steps": 7}, penalty=0.5)
    assert "[S red]FFF\nFHFH" in env.reset(seed=0)[0]
    hint, reward, *_ = env.step("downtown")
    assert (hint, reward) == ("That is no action. Reply with one of: left, down, right, up.", -0.5)
    *_, (_, reward, terminated, _, info) = map(env.step, "down down right right down right".split())
    assert (reward, terminated, info["success"]) == (1, True, True)
    env.reset(seed=0)
    assert [env.step("")[3] for _ in range(7)] == [False] * 6 + [True]


def test_the_cliffs_goal_is_success():
    (env := Gym(id=CLIFF)).reset(seed=0)
    moves = ["up", *["right"] * 11, "down"]
    assert [env.step(move)[4]["success"] for move in moves] == [False] * 12 + [True]


def test_check_env_finds_that_silence_pays_in_a_game_with_no_table():
    with pytest.raises(AssertionError, match=r"Silence.* earns -16"):
        agentrl.check_env("gym", env={"options": {"id": "tests/Toll-v0"}})


def test_frozen_lake_trains(recipe):
    # Single letters, which even a random model writes now and then.
    options = {"id": "FrozenLake-v1", "actions": ["l", "d", "r", "u"], "prompt": "{{ board }}"}
    recipe["env"] = {"id": "gym", "options": options}
    agentrl.train(recipe, rollout={"group_size": 16, "max_turn_tokens": 12}, run={"steps": 3})
    assert [line["grad_norm"] > 0 for line in read_metrics(recipe["run"]["dir"])] == [True] * 3
    episodes = agentrl.read_episodes(recipe["run"]["dir"])
    assert len({turn.state for episode in episodes for turn in episode.turns}) > 1


@pytest.mark.parametrize("id", ["tests/Echo-v0", "test_gymnasium:tests/Echo-v0"])
def test_an_environment_with_text_actions_trains_as_it_is(recipe, id):
    summary = agentrl.train(recipe, env={"id": id}, run={"steps": 1})
    assert summary["after"]["endings"] == {"truncated": 4} and summary["after"]["success"] > 0
    assert read_metrics(recipe["run"]["dir"])[0]["turns"] == 2
    assert read_metrics(recipe["run"]["dir"])[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "FrozenLake-v1"}, "env.id=gym env.options.id=FrozenLake-v1"),
        ({"id": "test_gymnasium:tests/Eco-v0"}, "Did you mean 'tests/Echo-v0'"),
        ({"id": "gym", "options": {"id": "FrozenLak-v1"}}, "Did you mean: `FrozenLake`"),
        ({"id": "gym", "options": {"id": "CartPole-v1"}}, "has no text rendering"),
        ({"id": "gym", "options": {"actions": ["a", "A", "b", "c"]}}, "4 different names"),
        ({"id": "gym", "options": {"options": {"slippery": False}}}, "slippery"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused(recipe, env, message):
    with pytest.raises(agentrl.InputError, match=message):
        agentrl.train(recipe, env=env)


class Drawn(gymnasium.Env):
    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012
    action_space = observation_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.board = "board" if render_mode == "ansi" else None

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def render(self):
        return self.board and StringIO(self.board)


def test_a_game_is_built_for_text_and_may_render_to_a_buffer(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Drawn-v0", EnvSpec("Drawn-v0", Drawn))
    assert Gym(id="Drawn-v0").reset(seed=0)[0].endswith("\n\nboard")


def test_a_registered_wrapper_is_not_dropped(recipe, monkeypatch):
    clip = gymnasium.wrappers.ClipReward.wrapper_spec(min_reward=0, max_reward=1)
    spec = EnvSpec("Clipped-v0", Echo, kwargs={"wanted": "a"}, additional_wrappers=(clip,))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(agentrl.InputError, match="wrapper ClipReward"):
        agentrl.evaluate(recipe, env={"id": spec.id})
