import math
import random
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PLUGINS, episode_of, read_metrics

import agentrl
from agentrl.advantages import estimate
from agentrl.advantages.credit import (
    assign_advantages,
    has_signal,
    load_estimator,
    recipe_estimator,
)
from agentrl.config.loading import load_recipe
from agentrl.store.episode_files import write_episodes

GROUPS = st.lists(
    st.lists(st.integers(-20, 20).map(lambda n: n / 10), min_size=1, max_size=4),
    min_size=1,
    max_size=6,
)


def z(value, values, normalize):
    if max(values) - min(values) <= 1e-9:
        return 0.0
    return (value - statistics.mean(values)) / (statistics.stdev(values) + 1e-6 if normalize else 1)


def scored(*turn_rewards, new_rows=False):
    turns = [([t] if new_rows else [1] * (t + 1), [1], None) for t in range(len(turn_rewards))]
    episode = episode_of(*turns)
    for turn, reward in zip(episode.turns, turn_rewards, strict=True):
        turn.reward = reward
    return episode


@given(GROUPS, st.booleans())
def test_grpo_equals_its_formula(rewards, normalize):
    totals = [sum(episode) for episode in rewards]
    for episode, actual in zip(
        rewards, estimate("grpo", rewards, normalize=normalize), strict=True
    ):
        assert actual == pytest.approx([z(sum(episode), totals, normalize)] * len(episode))


@given(GROUPS, st.booleans(), st.sampled_from([0.0, 0.9, 1.0]))
def test_per_step_equals_its_formula(rewards, normalize, gamma):
    def future(episode, t):
        return sum(gamma**k * reward for k, reward in enumerate(episode[t:]))

    advantages = estimate("per_step", rewards, normalize=normalize, gamma=gamma)
    for episode, actual in zip(rewards, advantages, strict=True):
        peers = [[future(e, t) for e in rewards if len(e) > t] for t in range(len(episode))]
        expected = [z(future(episode, t), values, normalize) for t, values in enumerate(peers)]
        assert actual == pytest.approx(expected)


def test_per_step_credits_the_return_and_not_the_turns_own_reward():
    advantages = estimate("per_step", [[1], [1], [0, 2], [0, 2]], normalize=False)
    assert advantages == [[-0.5], [-0.5], [0.5, 0.0], [0.5, 0.0]]


def random_step(seed):
    """Groups of uneven sizes, with ties, recurring states, values and every kind of ending."""
    rng, groups = random.Random(seed), []
    for _ in range(rng.randint(1, 4)):
        groups.append([])
        for _ in range(rng.randint(1, 6)):
            replies = [[1] * rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
            episode = episode_of(*(([1], reply, None) for reply in replies))
            episode.ending = rng.choice([ending for ending in agentrl.Ending if not ending.failed])
            episode.final_value = rng.gauss()
            for turn in episode.turns:
                turn.reward, turn.value = rng.choice([0.0, 0.0, 1.0, rng.gauss()]), rng.gauss()
                turn.state, turn.observation = rng.choice(["a", "b", None]), rng.choice("xy")
            groups[-1].append(episode)
    return groups


def future_of(episode, t, gamma):
    return sum(gamma**k * turn.reward for k, turn in enumerate(episode.turns[t:]))


def turns_of(*groups):
    return [(g, ep, t) for g in groups for ep in g for t in range(len(ep.turns))]


def over_tokens(score, step, place, normalize):
    scores = [score(g, ep, t) for g, ep, t in turns_of(*step) for _ in ep.turns[t].sampled_ids]
    return z(score(*place), scores, normalize)


def slow_rloo(step, group, episode, t):
    others = [other.reward for other in group if other is not episode]
    return episode.reward - statistics.mean(others) if others else 0.0


def slow_reinforce_pp(step, *place, normalize=True, gamma=1.0, group_baseline=False):
    def score(group, episode, t):
        baseline = statistics.mean(future_of(ep, min(t, len(ep.turns) - 1), gamma) for ep in group)
        return future_of(episode, t, gamma) - group_baseline * baseline

    return over_tokens(score, step, place, normalize)


def slow_gigpo(
    step, group, episode, t, normalize=True, gamma=0.95, step_weight=1, weigh_by_turns=False
):
    def key(episode, t):  # all actions here are the same
        return episode.turns[t].state or [turn.observation for turn in episode.turns[: t + 1]]

    totals = [ep.reward for ep in group for _ in (ep.turns if weigh_by_turns else [0])]
    peers = [
        future_of(ep, k, gamma) for _, ep, k in turns_of(group) if key(ep, k) == key(episode, t)
    ]
    own = z(future_of(episode, t, gamma), peers, normalize)
    return z(episode.reward, totals, normalize) + step_weight * own


def slow_turn_gae(step, *place, normalize=False, gamma=1.0, gae_lambda=0.95):
    def score(group, episode, t):
        last = episode.final_value if episode.ending == "truncated" else 0.0
        values = [*(turn.value for turn in episode.turns), last]
        return sum(
            (gamma * gae_lambda) ** (k - t) * (turn.reward + gamma * values[k + 1] - values[k])
            for k, turn in enumerate(episode.turns)
            if k >= t
        )

    return over_tokens(score, step, place, True) if normalize else score(*place)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (slow_rloo, {}),
        (slow_reinforce_pp, {}),
        (slow_reinforce_pp, {"gamma": 0.8, "normalize": False}),
        (slow_reinforce_pp, {"group_baseline": True}),
        (slow_gigpo, {}),
        (slow_gigpo, {"gamma": 0.5, "step_weight": 0.3, "normalize": False}),
        (slow_gigpo, {"weigh_by_turns": True}),
        (slow_turn_gae, {}),
        (slow_turn_gae, {"gamma": 0.9, "gae_lambda": 0.5}),
        (slow_turn_gae, {"normalize": True}),
    ],
)
def test_estimators_equal_their_formulas_on_random_steps(formula, options):
    estimator = load_estimator(formula.__name__.removeprefix("slow_"), options)
    for step in map(random_step, range(20)):
        assign_advantages(step, estimator)
        for group, episode, t in turns_of(*step):
            expected = formula(step, group, episode, t, **options)
            assert episode.turns[t].advantage == pytest.approx(expected, abs=1e-9)


def test_worked_examples():
    assert estimate("rloo", [[1], [0, 0], [0]]) == [[1.0], [-0.5, -0.5], [-0.5]]
    # State "b" comes on the second turn of one episode and the third of the other.
    states = [["a", "b"], ["a", "c", "b"]]
    gigpo = estimate("gigpo", [[0, 1], [0, 0, 0]], states, normalize=False, gamma=0.5)
    assert gigpo == [[0.75, 1.0], [-0.75, -0.5, -1.0]]
    assert estimate("reinforce_pp", [[4], [0]], tokens=[[1], [3]], normalize=False) == [[3], [-1]]
    critic = {"values": [[0.5, 0.25]] * 2, "final_values": [0, 2], "gae_lambda": 0.5}
    assert estimate("turn_gae", [[0, 1]] * 2, **critic) == [[0.125, 0.75], [1.125, 2.75]]


def test_the_critics_targets_are_lambda_returns_whatever_the_whitening(tmp_path):
    (episode, *_), *_ = random_step(0)
    episode.ending = agentrl.Ending.TRUNCATED
    write_episodes(tmp_path / "e.parquet", [episode])
    (stored,) = agentrl.read_episodes(tmp_path / "e.parquet")
    estimator = load_estimator("turn_gae", {"gamma": 0.9, "gae_lambda": 1, "normalize": True})
    turns = len(episode.turns)
    expected = [
        future_of(episode, t, 0.9) + 0.9 ** (turns - t) * episode.final_value for t in range(turns)
    ]
    assert estimator.value_targets(stored) == pytest.approx(expected)
    assert estimator.needs_values and not load_estimator("gigpo", {}).needs_values


def test_overlong_replies_are_charged_once():
    keys = {"overlong_buffer": 4, "overlong_factor": 0.1, "normalize": False}
    recipe = {"model": {"path": "x"}, "rollout": {"max_turn_tokens": 10}, "advantage": keys}
    group = [episode_of(([1], [1] * tokens, None)) for tokens in (1, 6, 7, 10)]
    for _ in range(2):  # as a step that refills does
        assign_advantages([group], recipe_estimator(load_recipe(recipe)))
    assert [ep.reward for ep in group] == pytest.approx([0, 0, -0.025, -0.1])
    assert group[3].turns[0].rewards == {"overlong": pytest.approx(-0.1)}
    assert group[3].turns[0].advantage == pytest.approx(-0.1 + 0.125 / 4)
    with pytest.raises(agentrl.InputError, match="more than rollout"):
        recipe_estimator(load_recipe(recipe, {"advantage.overlong_buffer": 11}))
    with pytest.raises(agentrl.InputError, match="needs overlong_buffer"):
        load_recipe(recipe, {"advantage.overlong_buffer": None})


OWN = """
def scaled(groups, scale, gamma=1.0):
    return [[scale * episode.returns(gamma) for episode in group] for group in groups]
def per_episode(groups):
    return [[episode.rewards.sum() for episode in group] for group in groups]
def not_finite(groups):
    return [[[float("nan")] for episode in group] for group in groups]
def raising(groups):
    groups[0][0].rewards[0] = 5
"""


def test_a_users_estimator_is_found_by_file_or_entry_point(tmp_path, monkeypatch):
    (tmp_path / "own_credit.py").write_text(OWN)
    (tmp_path / "own-1.dist-info").mkdir()
    (tmp_path / "own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
    entry_points = "[agentrl.estimators]\nmine = own_credit:scaled\n"
    (tmp_path / "own-1.dist-info/entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    for name in (f"{tmp_path}/own_credit.py:scaled", "mine"):
        assert estimate(name, [[0, 1]], scale=4, gamma=0.5) == [[2.0, 4.0]]
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("model: {path: x}\nadvantage: {estimator: 'own_credit.py:raising'}")
    assert recipe_estimator(load_recipe(recipe)).name == f"{tmp_path}/own_credit.py:raising"
    mistakes = {
        "scaled": "missing a required argument: 'scale'",
        "per_episode": "a number for each turn",
        "not_finite": "not finite",
        "raising": "raised ValueError: .*read-only",
    }
    for function, message in mistakes.items():
        with pytest.raises(agentrl.InputError, match=message):
            estimate(f"own_credit:{function}", [[1]])


@pytest.mark.parametrize("name", ["grpo", "rloo", "per_step", "gigpo"])
def test_flat_groups_get_exact_zeros_in_any_order(name):
    totals = [[0.35] * 8, [7], [0, 1], [7.7] * 8, [5, 5, 5], [0.1 + 0.2, 0.3]]
    groups = [[scored(total) for total in group] for group in totals]
    assign_advantages(groups, load_estimator(name, {}))
    assert [has_signal(group) for group in groups] == [False, False, True, False, False, False]
    assert {ep.turns[0].advantage for group in groups[3:] + groups[:2] for ep in group} == {0.0}


def test_neither_rows_nor_failed_episodes_change_a_baseline():
    failed = scored(100.0)
    failed.ending = agentrl.Ending.ENV_TIMEOUT
    group = [scored(0.0, 0.0, 3.0, new_rows=True), failed, scored(1.0)]
    assign_advantages([group], load_estimator("grpo", {"normalize": False}))
    assert [[turn.advantage for turn in ep.turns] for ep in group] == [[1.0] * 3, [None], [-1.0]]


def test_equal_totals_can_carry_signal():
    group = [scored(1.0, 0.0), scored(0.0, 1.0)]
    assign_advantages([group], load_estimator("per_step", {}))
    assert has_signal(group)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate("gpro", [[1]]), "Did you mean 'grpo'"),
        (lambda: estimate("grpo", [[1]], gamma=0.9), "grpo has no such option"),
        (lambda: estimate("grpo", [[1], [float("nan")]]), "finite"),
        (lambda: estimate("grpo", [[1]], states=[["a", "b"]]), "an entry for each reward"),
        (lambda: estimate("per_step", [[1]], gamma=2), "advantage.gamma: .* less than or equal"),
        (lambda: estimate("turn_gae", [[1]]), "needs a critic's values"),
        (lambda: estimate("turn_gae", [[1]], values=[[math.inf]]), "finite"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(agentrl.InputError, match=message):
        call()


def test_rewards_that_differ_by_rounding_are_equal():
    summed, whole = np.float32(10.1) + np.float32(20.2), np.float32(30.3)
    assert summed != whole and estimate("grpo", [[summed], [whole]] * 2) == [[0.0]] * 4
    assert estimate("reinforce_pp", [[summed], [whole]], group_baseline=True) == [[0.0]] * 2
    assert estimate("grpo", [[1000.01], [1000]])[0][0] > 0.7


@pytest.mark.parametrize("gamma", [1, 0.9])
def test_a_group_baseline_leaves_equal_episodes_nothing(gamma):
    assert estimate("reinforce_pp", [[1, 1]] * 2, group_baseline=True, gamma=gamma) == [[0, 0]] * 2


@pytest.mark.parametrize("name", ["grpo", "rloo", "per_step", "gigpo", "reinforce_pp"])
def test_where_all_earn_alike_a_charge_counts_by_its_size(name):
    def advantages(size):
        group = [scored(1.0) for _ in range(3)]
        for number, episode in enumerate(group):
            episode.turns[0].charge("kl", -size * number)
        assert load_estimator(name, {}).finds_flat(group)
        assign_advantages([group], load_estimator(name, {}))
        return np.array([episode.turns[0].advantage for episode in group])

    assert advantages(0.001)[0] > 0 and advantages(0.1) == pytest.approx(100 * advantages(0.001))


def test_without_a_state_only_equal_histories_share_credit():
    group = [scored(0.0, 0.0, 0.0, 1.0) for _ in range(4)]
    assign_advantages([group], load_estimator("gigpo", {}))
    assert not has_signal(group)


@pytest.mark.parametrize(
    "advantage", [{"overlong_buffer": 4}, {"estimator": "reinforce_pp", "group_baseline": True}]
)
def test_flat_groups_are_dropped_whatever_their_lengths(recipe, tmp_path, advantage):
    recipe["env"] = {"id": f"{PLUGINS}:SometimesFlat"}
    agentrl.train(recipe, advantage=advantage | {"drop_flat_groups": True}, run={"steps": 3})
    episodes = [each for each in agentrl.read_episodes(tmp_path / "run") if each.split == "train"]
    flat = [episode for episode in episodes if episode.seed % 2 == 0]
    assert flat and not has_signal(flat)
    for line in read_metrics(tmp_path / "run"):
        assert line["groups"] == line["groups_with_signal"] <= 2
