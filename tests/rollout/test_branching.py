"""Branched groups: restoring an environment, sampling a prefix once, and training it once."""

from itertools import count

import numpy as np
import pytest
import torch
from plugins import Counted
from support import PLUGINS, assert_same_as_unbroken, load_oracle, oracle_logprobs, read_metrics

import agentrl
from agentrl import InputError


@pytest.fixture
def trees(recipe):
    recipe["rollout"] |= {"group_size": 6, "max_turns": 4, "branching": {"roots": 2}}
    recipe |= {"env": {"id": Counted}, "advantage": {"estimator": "tree"}, "eval": {"tasks": 0}}
    return recipe


def first_groups(recipe, **overrides):
    Counted.steps = 0
    with agentrl.Session(recipe, **overrides) as session:
        return session.rollout()


def own_turns(groups):
    episodes = (episode for group in groups for episode in group)
    return [turn for ep in episodes for n, turn in enumerate(ep.turns) if not ep.inherits(n)]


def test_a_snapshot_gives_what_replay_gives_without_its_steps(trees):
    replayed = first_groups(trees)
    assert Counted.steps == 2 * 6 * 4
    restored = first_groups(trees, **{"env.options.hooks": True})
    assert Counted.steps == len(own_turns(restored)) < 40
    assert [[ep.turns for ep in g] for g in restored] == [[ep.turns for ep in g] for g in replayed]
    for group in replayed:
        assert [ep.root for ep in group] == [0, 1] * 3 and group[2].parent != group[4].parent
        for branch in group[2:]:
            root, shared = group[branch.root], branch.parent.turns
            assert 0 < shared < 4 and branch.turns[:shared] == root.turns[:shared]
            assert branch.turns[shared].context_ids == root.turns[shared].context_ids
            assert branch.turns[shared].sampled_ids != root.turns[shared].sampled_ids


@pytest.mark.parametrize("runs_in", ["loop", "process"])
def test_one_that_replays_differently_is_refused_unless_it_has_snapshots(trees, runs_in):
    env = {"id": f"{PLUGINS}:Counted", "options": {"noisy": True}, "runs_in": runs_in}
    trees["env"] = env | ({"workers": 1} if runs_in == "process" else {})
    with pytest.raises(InputError, match=r"replays differently.*observation after turn 1 was"):
        first_groups(trees)
    for group in first_groups(trees, **{"env.options.hooks": True}):
        for episode in group:
            assert int(episode.final_observation.split()[0]) == round(10 * episode.reward)
        assert len(group) == 6


def test_an_agent_that_does_not_repeat_itself_is_refused(trees):
    class Numbering(agentrl.Agent):
        numbers = count()

        def observe(self, observation, info):
            return super().observe(f"{next(self.numbers)} {observation}", info)

    with pytest.raises(InputError, match="turn 1 has another context"):
        first_groups(trees, agent={"id": Numbering})


def test_surprise_takes_the_least_likely_replies(trees):
    for group in first_groups(trees, **{"rollout.branching.at": "surprise"}):
        means = [np.mean(turn.logprobs) for turn in group[0].turns[1:]]
        assert [group[n].parent.turns - 1 for n in (2, 4)] == list(np.argsort(means)[:2])


def test_the_branches_of_a_failed_root_are_played_whole(trees):
    class FailsOnce(Counted):
        def step(self, action):
            if not Counted.steps:
                Counted.steps = 1
                raise ConnectionError
            return super().step(action)

    first, _ = first_groups(trees, env={"id": FailsOnce})
    assert [(ep.index, ep.root) for ep in first] == [(1, 1), (2, 2), (3, 1), (4, 4), (5, 1)]


@pytest.mark.parametrize("drops_roots", [False, True])
def test_a_shared_turn_is_sampled_once_and_trained_once(trees, tiny_model, drops_roots):
    with agentrl.Session(trees, trainer={"max_grad_norm": None}) as session:
        everything = session.rollout()
        groups = [group[2 * drops_roots :] for group in everything]
        groups[0][-1].turns[-1].trained = False
        session.credit(groups)
        metrics = session.update(groups)
    assert metrics["engine/sampled_tokens"] == sum(
        len(t.sampled_ids) for t in own_turns(everything)
    )
    assert metrics["reward"] == pytest.approx(
        np.mean([e.reward for g in everything for e in g[:2]])
    )

    turns = [(ep, turn) for group in groups for ep in group for turn in ep.turns if turn.trained]
    once = {(ep.group, *t.context_ids, *t.sampled_ids): t for ep, t in turns}.values()
    oracle, tokens = load_oracle(tiny_model), sum(len(turn.sampled_ids) for turn in once)
    terms = (
        t.advantage * oracle_logprobs(oracle, t.context_ids, t.sampled_ids).sum() for t in once
    )
    (-sum(terms) / tokens).backward()
    norm = torch.cat([weight.grad.flatten() for weight in oracle.parameters()]).norm().item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_a_restored_branch_has_its_roots_dice_and_none_of_its_future(trees):
    class Dice(Counted):
        def reset(self, *, seed=None, options=None):
            agentrl.Env.reset(self, seed=seed)
            return super().reset(seed=seed)

        def step(self, action):
            _, *rest, _ = super().step(action)
            return str(self.np_random.integers(1000)), *rest, {"said": self.said}

    for group in first_groups(trees, env={"id": Dice, "options": {"hooks": True}}):
        for episode in group:
            assert [t.observation for t in episode.turns] == [t.observation for t in group[0].turns]
            assert [len(turn.info["said"]) for turn in episode.turns] == [1, 2, 3, 4]


def test_a_lone_roots_first_turn_gets_a_rival(trees):
    for group in first_groups(trees, **{"rollout.branching.roots": 1}):
        assert {episode.parent.turns for episode in group[1:]} == {0, 1, 2, 3}


def test_a_shared_turn_trains_on_the_mean_that_a_loop_gave_its_copies(trees, tmp_path):
    with agentrl.Session(trees) as session:
        tree = session.rollout()[0][::2]
        for episode in tree:
            for turn in episode.turns:
                turn.advantage, turn.trained = episode.index, episode.index > 0
        tree[1].turns[0].columns["advantage/mine"] = [2] * len(tree[1].turns[0].sampled_ids)
        metrics = session.update([tree])
    stored = agentrl.read_episodes(tmp_path / "run")
    assert {*stored[2].turns[0].token_advantages} == {*stored[4].turns[0].token_advantages} == {4}
    once = {(*t.context_ids, *t.sampled_ids): t for ep in tree[1:] for t in ep.turns}.values()
    trained = np.concatenate([turn.token_advantages for turn in once])
    assert metrics["loss"] == pytest.approx(-trained.mean())


def test_it_resumes_and_ends_on_its_budget_of_tokens(trees, tmp_path):
    trees["run"] |= {"steps": 50, "sampled_tokens": 400}
    agentrl.train(trees, run={"sampled_tokens": 1})
    assert len(read_metrics(tmp_path / "run")) == 1
    agentrl.train(trees)
    sampled = np.cumsum([line["engine/sampled_tokens"] for line in read_metrics(tmp_path / "run")])
    assert sampled[-2] < 400 <= sampled[-1]
    assert_same_as_unbroken(trees, tmp_path)


async def through_the_gateway(task, base_url):
    return 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rollout.branching.roots": 6}, "fewer roots"),
        ({"rollout.branching": None}, "tree needs rollout.branching"),
        ({"rollout.max_turns": 1}, "cannot act"),
        ({"env.id": through_the_gateway}, "cannot be replayed"),
    ],
)
def test_branching_that_cannot_work_is_refused(trees, overrides, message):
    with pytest.raises(InputError, match=message):
        agentrl.train(trees, **overrides)
