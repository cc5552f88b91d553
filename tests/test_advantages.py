import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import episode_of

import agentrl
from agentrl.advantages import estimate
from agentrl.advantages.credit import assign_advantages, has_signal, load_estimator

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


@pytest.mark.parametrize("name", ["grpo", "per_step"])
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
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(agentrl.InputError, match=message):
        call()
