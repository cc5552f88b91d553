"""Each loss against its formula, written out token by token on transformers."""

import copy
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import (
    PLUGINS,
    assert_relatively_close,
    episode_of,
    load_decoder,
    load_oracle,
    oracle_distributions,
    oracle_logprobs,
    read_metrics,
)
from test_gradients import assert_same_gradients

import agentrl
from agentrl import Ending, InputError
from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig
from agentrl.engines.protocol import PLAIN
from agentrl.episode import VersionSpan
from agentrl.model.families.native import hugging_face_name
from agentrl.trainer.critic import Critic
from agentrl.trainer.trainer import Trainer

OWN = f"{PLUGINS}:squared_ratio_loss"


def random_groups(oracle, seed):
    """Episodes of several rows, some turns without advantage, and an engine that is a bit off."""
    rng = np.random.default_rng(seed)

    def ids(most):
        return rng.integers(1, 200, size=rng.integers(1, most)).tolist()

    groups = []
    for prompt in (ids(9), ids(9)):
        groups.append([])
        for _ in range(3):
            first = ids(6)
            turns = (prompt, first), (prompt + first + ids(3), ids(6)), (prompt + ids(3), ids(6))
            advantages = rng.normal(size=3) * (rng.random(3) < 0.7)
            groups[-1].append(
                episode_of(*((*t, a) for t, a in zip(turns, advantages, strict=True)))
            )
            for turn in groups[-1][-1].turns:
                exact = oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids).detach()
                turn.logprobs = (exact + torch.tensor(rng.normal(size=len(exact)) / 2)).tolist()
                turn.versions = [VersionSpan(len(exact), 0)]
    return groups


def formula(config, groups, model, old_model, reference):
    episodes, total = [episode for group in groups for episode in group], 0
    tokens = sum(len(turn.sampled_ids) for episode in episodes for turn in episode.turns)
    low, high = {"gspo": (3e-4, 4e-4), "cispo": (1, 4)}.get(config.policy, (0.2, 0.2))
    low, high = config.clip_low or low, config.clip_high or high
    for episode in episodes:
        new, old, start = (
            [oracle_logprobs(each, turn.context_ids, turn.sampled_ids) for turn in episode.turns]
            for each in (model, old_model, reference)
        )
        length = sum(map(len, new))
        divisor = {
            "token_mean": tokens,
            "episode_mean": len(episodes) * length,
            "token_sum": len(episodes) * config.divisor,
        }[config.aggregation]
        for t, turn in enumerate(episode.turns):
            span = slice(t, t + 1) if config.sequence == "turn" else slice(None)
            mean = (torch.cat(new[span]) - torch.cat(old[span])).mean().item()
            for i, logp in enumerate(new[t]):
                a, rho = turn.advantage, (logp - old[t][i].item()).exp()
                if config.policy == "gspo":
                    rho = (mean + logp - logp.item()).exp()
                value = max(-rho * a, -rho.clamp(1 - low, 1 + high) * a)
                if config.policy == "ppo" and config.dual_clip and a < 0:
                    value = min(value, torch.tensor(-config.dual_clip * a))
                elif config.policy == "cispo":
                    value = -min(max(rho.item(), 1 - low), 1 + high) * a * logp
                elif config.policy == OWN:
                    value = -a * rho + config.options["weight"] * (rho - math.exp(mean)) ** 2
                weight = math.exp(old[t][i].item() - turn.logprobs[i])
                if config.engine_correction == "cap":
                    value = value * min(weight, config.engine_high)
                elif config.engine_correction == "band":
                    value = value * weight * (config.engine_low <= weight <= config.engine_high)
                d = logp - start[t][i].item()
                forms = {"k1": d, "k2": d * d / 2, "k3": ((-d).exp() + d - 1).clamp(-10, 10)}
                total = total + (value + config.kl * forms[config.kl_form]) / divisor
    return total


@pytest.mark.parametrize("tokens", [12, 1000])
@pytest.mark.parametrize(
    "config",
    [
        {"clip_low": 0.1, "clip_high": 0.28, "dual_clip": 1.2, "kl": 0.5},
        {"dual_clip": None, "aggregation": "episode_mean", "kl": 0.5, "kl_form": "k1"},
        {"aggregation": "token_sum", "divisor": 7, "kl": 0.5, "kl_form": "k2"},
        {"engine_correction": "cap", "engine_high": 1.5},
        {"engine_correction": "band", "engine_low": 0.7, "kl": 0.2},
        {"policy": "gspo"},
        {"policy": "gspo", "sequence": "turn", "clip_low": 0.05, "aggregation": "episode_mean"},
        {"policy": "cispo"},
        {"policy": "cispo", "clip_low": 0.1, "clip_high": 0.1},
        {"policy": OWN, "options": {"weight": 0.3}, "sequence": "episode"},
    ],
    ids=str,
)
def test_a_second_update_has_the_formulas_value_and_gradient(tiny_model, config, tokens):
    config, old = LossConfig(**config), load_oracle(tiny_model)
    groups, model, reference = random_groups(old, tokens), copy.deepcopy(old), copy.deepcopy(old)
    decoder, start, seen = load_decoder(tiny_model), load_decoder(tiny_model), {}
    start.weights()["norm.weight"].data.mul_(0.5)
    reference.model.norm.weight.data.mul_(0.5)
    model.model.norm.weight.data.mul_(1.5)

    def step(lr):
        seen.update({hugging_face_name(n): w.grad for n, w in decoder.weights().items()})
        trainer.optimizer.clear()
        decoder.weights()["norm.weight"].data.mul_(1.5)
        return 1.0

    at_hand = (lambda: nullcontext(start)) if config.kl else None
    trainer = Trainer(
        decoder, TrainerConfig(passes=2, micro_batch_tokens=tokens), config, PLAIN, at_hand
    )
    trainer.optimizer.step = step
    report = trainer.update(groups, lr=0)
    (expected := formula(config, groups, model, old, reference)).backward()
    assert report.losses[1] == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
    assert_same_gradients(seen, {name: weight.grad for name, weight in model.named_parameters()})
    if config.policy == "gspo":  # the extra pass runs only where a sequence spans micro-batches
        is_spread = tokens == 12 and config.sequence != "turn"
        assert (report.counters.scored_tokens > 0) == is_spread


def test_the_ratio_guard_skips_an_update_that_went_too_far(tiny_model):
    groups = [[episode_of(([1, 2, 3], [4], 1.0))]]
    for guard, updates in [(None, 3), (1.5, 1)]:
        loss = LossConfig(ratio_guard=guard)
        trainer = Trainer(load_decoder(tiny_model), TrainerConfig(passes=3), loss)
        counters = trainer.update(groups, lr=1e-2).counters
        assert (counters.updates, counters.guarded_updates) == (updates, 3 - updates)


def test_kl_inside_the_reward_charges_each_turn_its_tokens_divergence(recipe, tiny_model, tmp_path):
    recipe |= {"loss": {"kl": 0.5, "kl_in": "reward", "kl_form": "k1"}, "eval": {"tasks": 0}}
    agentrl.train(recipe, run={"steps": 1})
    policy, start = load_oracle(tmp_path / "run/model"), load_oracle(tiny_model)
    agentrl.train(recipe)
    episodes = [ep for ep in agentrl.read_episodes(tmp_path / "run") if ep.step == 2]
    for turn in (turn for episode in episodes for turn in episode.turns):
        new, old = (oracle_logprobs(m, turn.context_ids, turn.sampled_ids) for m in (policy, start))
        assert turn.rewards["kl"] == pytest.approx(-0.5 * (new - old).sum().item(), abs=1e-4)
    rewards = [[turn.reward for turn in episode.turns] for episode in episodes[:4]]
    stored = [episode.turns[0].advantage for episode in episodes[:4]]
    assert stored == pytest.approx([a[0] for a in agentrl.advantages.estimate("grpo", rewards)])


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ({"policy": "gpso"}, "Did you mean 'gspo'"),
        ({"policy": f"{PLUGINS}:mean_loss"}, "a loss for each token"),
        ({"policy": OWN, "options": {"wieght": 1}}, "Did you mean 'weight'"),
        ({"policy": "cispo", "dual_clip": 2}, "dual_clip needs policy: ppo"),
        ({"divisor": 9}, "divisor needs aggregation: token_sum"),
        ({"kl_form": "k1"}, "kl_form needs kl above 0"),
    ],
)
def test_a_wrong_loss_is_refused(recipe, loss, said):
    with pytest.raises(InputError, match=said):
        agentrl.train(recipe, loss=loss)


def test_the_critics_error_falls_where_the_values_are_known(tiny_model):
    """The first token says what is paid after the second turn: 1 or -1, plus noise."""
    critic, rng = (
        Critic(load_decoder(tiny_model, value_head=True), TrainerConfig()),
        np.random.default_rng(0),
    )

    def game(sign):
        prompt, reply = [10 + sign, 3], rng.integers(20, 30, size=2).tolist()
        return episode_of((prompt, reply, 0), ([*prompt, *reply, 4], [5], 0))

    def error():
        ended, cut = game(-1), game(1)
        cut.turns.pop()
        cut.ending = Ending.MAX_TURNS  # so that its last value is that of a second turn
        values = np.concatenate(critic.values([[ended, cut]]))
        return np.abs(values - [-0.9, -1, 0, 0.9, 1]).max()

    assert error() == 1
    for step in range(120):
        paid = (signs := rng.choice([-1, 1], size=8)) + rng.normal(size=8) / 5
        games = list(map(game, signs))
        for episode, reward in zip(games, paid, strict=True):
            for turn, share in zip(episode.turns, [0.9, 1], strict=True):
                turn.scores["value_target"] = share * reward
        critic.update([games], 3e-3 * (1 - step / 120))
    assert error() < 0.2


def test_a_run_with_a_critic_stores_its_values_and_resumes_it(recipe, tmp_path):
    recipe |= {"advantage": {"estimator": "turn_gae"}, "eval": {"tasks": 0}}
    recipe["trainer"]["critic_lr"] = 1e-2
    agentrl.train(recipe, run={"steps": 12})
    agentrl.train(recipe, run={"steps": 2, "dir": tmp_path / "broken"})
    agentrl.train(recipe, run={"steps": 4, "dir": tmp_path / "broken"})
    whole, broken = (
        [m["critic/loss"] for m in read_metrics(tmp_path / n)] for n in ("run", "broken")
    )
    assert broken == whole[:4]
    turns = [(ep.step, turn) for ep in agentrl.read_episodes(tmp_path / "run") for turn in ep.turns]
    assert all((turn.value == 0) == (step == 1) for step, turn in turns)
    assert np.mean([turn.value for step, turn in turns if step > 8]) > 0.3  # rewards are positive


@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 4096])
def test_a_loss_over_turns_and_episodes_whatever_the_micro_batch(tiny_model, micro_batch_tokens):
    oracle, ours = load_oracle(tiny_model), load_decoder(tiny_model)
    groups = random_groups(oracle, 0)
    groups[0][0].turns[1].trained, values = False, []
    for episode in (episode for group in groups for episode in group):
        turns = [turn for turn in episode.turns if turn.trained]
        wholes = [oracle_distributions(oracle, t.context_ids, t.sampled_ids) for t in turns]
        own = [of[range(len(of)), t.sampled_ids] for of, t in zip(wholes, turns, strict=True)]
        of_episode = torch.cat(own).sum() / 10
        for turn, whole, logprobs in zip(turns, wholes, own, strict=True):
            of_turn = (-(whole.exp() * whole).sum(1) * (torch.tensor(turn.sampled_ids) % 2)).mean()
            ratio = (logprobs - logprobs.detach()).exp()
            values.append(turn.advantage * of_episode.sin() * ratio + of_turn * of_episode)
    (expected := torch.cat(values).mean()).backward()

    loss = LossConfig(policy=f"{PLUGINS}:whole_episode_loss", sequence="episode")
    trainer = Trainer(ours, TrainerConfig(micro_batch_tokens=micro_batch_tokens), loss)
    trainer.optimizer.step = lambda lr: 0.0
    report = trainer.update(groups, 0.0)
    assert report.losses == [pytest.approx(expected.item(), rel=1e-5)]
    assert (report.counters.scored_tokens > 0) == (micro_batch_tokens < 4096)
    wanted = {name: weight.grad for name, weight in oracle.named_parameters()}
    for name, weight in ours.weights().items():
        for stored_name, gradient in ours.names.stored_as(name, weight.grad):
            assert_relatively_close(gradient, wanted[stored_name], name)


def test_a_loss_is_never_shown_part_of_an_episode_as_the_whole(tiny_model):
    loss = LossConfig(policy=f"{PLUGINS}:whole_episode_loss")
    with pytest.raises(InputError, match=r"Set loss\.sequence=episode"):
        Trainer(load_decoder(tiny_model), TrainerConfig(), loss)
