"""`graph` and `tree` against slow formulas, and what any estimator may see and return."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plugins import Vowels
from support import episode_of

import agentrl
from agentrl import InputError
from agentrl.advantages import estimate
from agentrl.advantages.credit import Estimator, assign_advantages, load_estimator
from agentrl.episode import Parent
from agentrl.redaction import for_the_model
from agentrl.store.episode_files import write_episodes

TURN = st.tuples(st.sampled_from([0, 0, 1, -0.5]), st.sampled_from(["a", "b", "c", None]))
GROUP = st.lists(st.lists(TURN, min_size=1, max_size=5), min_size=1, max_size=4)


def z(value, among):
    return (value - np.mean(among)) / (np.std(among, ddof=1) + 1e-6) if np.ptp(among) > 1e-9 else 0


@settings(max_examples=40)
@given(GROUP, st.sampled_from([0.5, 0.95, 1.0]))
def test_graph_is_the_fixed_point_of_its_two_equations(group, gamma):
    rewards, states = ([[turn[part] for turn in episode] for episode in group] for part in (0, 1))
    key = {(i, t): s or (i, t) for i, own in enumerate(states) for t, s in enumerate(own)}
    peers = {place: [other for other in key if key[other] == key[place]] for place in key}
    q = dict.fromkeys(key, 0.0)
    for _ in range(600):
        v = {place: sum(q[p] for p in peers[place]) / len(peers[place]) for place in key}
        q = {(i, t): rewards[i][t] + gamma * v.get((i, t + 1), 0) for i, t in key}
    found, totals = (
        estimate("graph", rewards, states, gamma=gamma, step_weight=0.7),
        list(map(sum, rewards)),
    )
    for i, t in key:
        wanted = z(totals[i], totals) + 0.7 * z(q[i, t], [q[p] for p in peers[i, t]])
        assert found[i][t] == pytest.approx(wanted, abs=1e-5)


def test_graph_is_gigpo_until_episodes_cross_and_then_lends_their_success():
    rewards, apart = [[0, 1], [0, 0], [0, 0]], [["s", "a"], ["s", "b"], ["s", "c"]]
    assert np.allclose(estimate("graph", rewards, apart), estimate("gigpo", rewards, apart))
    _, crossed, other = estimate("graph", rewards, [["s", "a"], ["s", "a"], ["s", "c"]])
    assert crossed[0] > other[0]


def leaves(totals, parents):
    group = []
    for index, (total, parent) in enumerate(zip(totals, parents, strict=True)):
        group.append(episode := episode_of(*(([1] * n, [1, 1], None) for n in (1, 4, 7))))
        episode.index, episode.parent, episode.turns[-1].reward = index, parent, total
    return group


def test_tree_is_its_formula_and_a_shared_turn_takes_the_mean_of_its_leaves():
    totals = [1, 0, 3, 2, 0.5]
    group = leaves(totals, [None, None, Parent(0, 1), Parent(1, 2), Parent(0, 2)])
    assign_advantages([group], load_estimator("tree", {}))
    trees = [[0, 2, 4], [1, 3], [0, 2, 4], [1, 3], [0, 2, 4]]
    leaf = [z(r, totals) + z(r, np.take(totals, of)) for r, of in zip(totals, trees, strict=True)]
    below = [
        [[0, 2, 4], [0, 4], [0]],
        [[1, 3], [1, 3], [1]],
        [[0, 2, 4], [2], [2]],
        [[1, 3], [1, 3], [3]],
        [[0, 2, 4], [0, 4], [4]],
    ]
    wanted = [[np.take(leaf, of).mean() for of in episode] for episode in below]
    assert np.allclose([[turn.advantage for turn in ep.turns] for ep in group], wanted)


def credit(function):
    group = leaves([1, 0], [None, None])
    group[0].task = {"tags": ["a"]}
    assign_advantages([group], Estimator("mine", function, {}))
    return group


def test_an_estimator_may_credit_some_turns_by_token_and_a_later_one_replaces_that():
    group = credit(lambda groups: [[[1, [1, 3], np.float32(2)], np.ones((3, 2))]])
    assert [t.token_advantages.tolist() for t in group[0].turns] == [[1, 1], [1, 3], [2, 2]]
    assert [t.advantage for t in group[0].turns] == [1, 2, 2]
    assign_advantages([group], load_estimator("grpo", {"normalize": False}))
    assert [t.token_advantages.tolist() for t in group[0].turns] == [[0.5, 0.5]] * 3
    for wrong, message in ([1, 2, 3], "a turn's tokens"), ([1, np.nan], "finite"), (None, "finite"):
        with pytest.raises(InputError, match=message):
            credit(lambda groups, wrong=wrong: [[[1, wrong, 2], [0, 0, 0]]])


@pytest.mark.parametrize(
    "change",
    [
        lambda ep: setattr(ep, "success", True),
        lambda ep: setattr(ep.turns[0], "reward", 9),
        lambda ep: ep.turns[0].add_reward(1, {}),
        lambda ep: ep.turns[1].previous.rewards.update(a=1),
        lambda ep: ep.turns[0].sampled_ids.append(1),
        lambda ep: ep.turns.pop(),
        lambda ep: ep.task["tags"].clear(),
    ],
)
def test_an_estimator_cannot_change_an_episode(change):
    with pytest.raises(InputError, match="can only read"):
        credit(lambda groups: change(groups[0][0].episode))


class Telling(Vowels):
    def reset(self, *, seed=None, options=None):
        self.path = []
        return super().reset(seed=seed, options=options)[0], {
            "level": np.int64(3),
            "gold_reply": "a",
        }

    def step(self, action):
        self.path.append(len(self.path))
        *outcome, _ = super().step(action)
        odd = {"sim": object(), "frame": np.zeros(10**5), "login": {"api_key": "sk-1234567"}}
        return *outcome, {"path": self.path, "rewards": {"process": 0.25}, **odd}


class Curious(agentrl.Agent):
    def start(self, observation, info, task):
        assert info == {"level": 3}
        return super().start(observation, info, task)


def test_an_estimator_sees_each_turns_info_as_it_was_and_as_it_is_stored(recipe):
    seen = []

    def reader(groups):
        episode = groups[0][0].episode
        copy.deepcopy(episode.info).clear()
        seen.append(json.loads(json.dumps([episode.info, episode.turns[0].info])))
        return [[[t.rewards["process"] for t in ep.episode.turns] for ep in g] for g in groups]

    plugins = {"env.id": Telling, "agent.id": Curious, "advantage.estimator": reader}
    agentrl.train(recipe, run={"steps": 1}, eval={"tasks": 0}, **plugins)
    odd = {"sim": "<object>", "frame": "<ndarray>", "login": {"api_key": "<secret>"}}
    wanted = [{"level": 3, "gold_reply": "a"}, {"path": [0], "rewards": {"process": 0.25}, **odd}]
    stored = agentrl.read_episodes(recipe["run"]["dir"])[0]
    assert seen[0][1]["login"]["api_key"] != "<secret>"  # only what is stored is blanked by name
    seen[0][1]["login"] = odd["login"]
    assert seen == [wanted] == [[stored.info, stored.turns[0].info]]
    assert stored.turns[0].advantage == 0.25


def test_stored_info_has_no_secrets_and_blanks_no_observation(tmp_path):
    key, episode = "k3y-of-the-3rd-room-77", episode_of(([1, 2], [3], 0.0))
    episode.info = {"credentials": {"value": key}, "room_key": key}
    episode.turns[0].info = {"db": f"postgres://bob:{key}@db", "ran": f"curl --api-key {key}"}
    write_episodes(tmp_path / "000001-train.parquet", [episode])
    (stored,) = agentrl.read_episodes(tmp_path / "000001-train.parquet")
    assert str([stored.info, stored.turns[0].info]).count("<secret>") == 4
    assert for_the_model(key) == key
