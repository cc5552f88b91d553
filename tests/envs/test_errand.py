import json

import numpy as np
import pytest
from agentrl_envs.errand import Errand
from agentrl_envs.errand.house import EXITS, distances

BACK = {"north": "south", "south": "north", "west": "east", "east": "west"}


def play(seed, choose, **options):
    env = Errand(rules=False, **options)
    env.reset(seed=seed)
    steps = [env.step(choose(env))]
    while not steps[-1][2]:
        steps.append(env.step(choose(env)))
    return steps


def teacher(skill):
    rng = np.random.default_rng(0)
    return lambda env: env.demonstrate(skill, rng)


def test_every_door_leads_both_ways_and_every_room_is_reached():
    assert EXITS["landing"] == {"south": "hall", "west": "bedroom", "east": "parlour"}
    for room, exits in EXITS.items():
        assert all(EXITS[other][BACK[door]] == room for door, other in exits.items())
    assert len(distances("attic")) == 16


def test_the_teacher_takes_a_shortest_way_and_is_paid_at_the_end_alone():
    for seed in range(20):
        start, _ = Errand(rules=False).reset(seed=seed)
        rewards = [reward for _, reward, *_ in play(seed, teacher(1))]
        assert rewards == [0] * (distances("kitchen")[start] + 3 + 3 - 1) + [1]


def test_a_random_walk_seldom_wins():
    walker = teacher(0)
    assert 0.06 < np.mean([play(seed, walker)[-1][1] for seed in range(300)]) < 0.18


@pytest.mark.parametrize("reply", ["", "up", "north south", "north"])
def test_what_leads_nowhere_uses_up_the_turns(reply):
    steps = play(0, lambda env: reply, turns=24)
    assert len(steps) == 24 and steps[-1][4]["success"] is False
    assert steps[-1][0] == steps[-2][0]


def test_the_stops_count_only_in_their_order():
    env = Errand(rules=False)
    env.reset(seed=0)
    env.restore(("parlour", 0, 0))
    moves = ["North.", "south", "west", "west", "east", "south", "east"]
    seen = [env.step(move)[0] for move in moves]
    assert seen == ["study", "parlour", "landing", "bedroom", "landing", "hall", "key kitchen"]


def test_the_state_key_is_what_the_player_sees_and_recurs():
    steps = play(0, teacher(0))
    assert all(info["state"] == observation for observation, *_, info in steps)
    assert len({info["state"] for *_, info in steps}) < len(steps)


def test_a_restored_game_goes_on_alike_and_ends_in_the_same_turn():
    first, second, choose = Errand(turns=9), Errand(turns=9), teacher(1)
    first.reset(seed=1), second.reset(seed=1)
    for _ in range(6):
        first.step(choose(first))
    second.restore(json.loads(json.dumps(first.snapshot())))
    for turn in (7, 8, 9):
        assert (step := first.step("wait")) == second.step("wait") and step[2] == (turn == 9)
