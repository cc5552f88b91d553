"""Raw gradients against transformers', which sees each turn alone and nothing packed."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_relatively_close,
    episode_of,
    load_decoder,
    load_oracle,
    micro_batches,
    oracle_distributions,
    write_model,
)

from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig
from agentrl.engines.protocol import Sampling
from agentrl.model.families.native import hugging_face_name
from agentrl.trainer import head
from agentrl.trainer.trainer import Trainer

MODELS = {
    "qwen3": {"head_dim": 16},
    "qwen2": {"tie_word_embeddings": True},
    "llama": {"tie_word_embeddings": True, "pad_token_id": 2, "num_key_value_heads": 1},
}


def token_lists(low, high):
    # Few distinct tokens, so that rows share, repeat and contain each other.
    return st.lists(st.integers(1, 3), min_size=low, max_size=high)


@st.composite
def forests(draw):
    """Groups of episodes whose turns extend their history, or cut it and open a new row."""
    groups = []
    for _ in range(draw(st.integers(1, 3))):
        prompt, group = draw(token_lists(1, 30)), []
        for _ in range(draw(st.integers(1, 4))):
            turns, context = [], prompt
            for _ in range(draw(st.integers(1, 3))):
                sampled = draw(token_lists(1, 6))
                turns.append((context, sampled, draw(st.sampled_from([-1.5, 0.0, 0.4, 1.0]))))
                history = context + sampled
                kept = draw(st.one_of(st.just(len(history)), st.integers(1, len(history))))
                context = history[:kept] + draw(token_lists(0, 5))
            group.append(episode_of(*turns))
        groups.append(group)
    return groups


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tiny_model, tmp_path_factory):
    name = request.param
    return write_model(tmp_path_factory.mktemp(name), tiny_model, name, **MODELS[name])


@pytest.fixture(scope="module")
def models(folder):
    """Ours with and without checkpointing, the oracle, and a different model as both references."""
    reference, oracle_reference = load_decoder(folder), load_oracle(folder)
    with torch.no_grad():
        reference.weights()["norm.weight"].mul_(0.7)
        oracle_reference.model.norm.weight.mul_(0.7)
    ours = {flag: load_decoder(folder, checkpointing=flag) for flag in (False, True)}
    return ours, reference, load_oracle(folder), oracle_reference


def gradients_of(decoder, groups, config, loss, temperature=1.0, reference=None):
    """What the optimizer is given in a real update."""
    at_hand = reference and partial(nullcontext, reference)
    trainer, seen = Trainer(decoder, config, loss, Sampling(temperature), at_hand), {}

    def record(lr):
        named = hugging_face_name if decoder.family.has_fused_layers else str
        seen.update({named(n): w.grad for n, w in decoder.weights().items()})
        decoder.module.zero_grad()
        return 0.0

    trainer.optimizer.step = record
    report = trainer.update(groups, lr=0.0)
    for name in [name for name in seen if name.endswith("experts.gate_proj")]:  # one stack there
        both = [seen.pop(name), seen.pop(name.replace("gate_proj", "up_proj"))]
        seen[name.replace("gate_proj", "gate_up_proj")] = torch.cat(both, dim=1)
    return seen, report


def oracle_gradients(oracle, groups, loss, temperature=1.0, reference=None):
    oracle.zero_grad()
    turns = [turn for group in groups for episode in group for turn in episode.turns]
    total = 0
    for turn in turns:
        chosen = range(len(turn.sampled_ids)), turn.sampled_ids
        inputs = turn.context_ids, turn.sampled_ids, temperature
        distributions = oracle_distributions(oracle, *inputs)
        logprobs = distributions[chosen]
        if loss is None:
            total -= logprobs.sum()
            continue
        total -= turn.advantage * (logprobs - logprobs.detach()).exp().sum()
        total += loss.entropy * (distributions.exp() * distributions).sum()
        if loss.kl:
            d = logprobs - oracle_distributions(reference, *inputs)[chosen].detach()
            total += loss.kl * ((-d).exp() + d - 1).sum()
    total = total / sum(len(turn.sampled_ids) for turn in turns)
    total.backward()
    return {name: weight.grad for name, weight in oracle.named_parameters()}, total.item()


def assert_same_gradients(actual, expected):
    scale = max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        if gradient.abs().max() > 1e-3 * scale:
            assert_relatively_close(actual[name], gradient, name)
        else:  # nearly cancelled out, so that rounding is most of what is left
            assert (actual.get(name, 0) - gradient).abs().max() <= 1e-6 * max(scale, 1), name


@settings(max_examples=60)
@given(
    groups=forests(),
    share=st.booleans(),
    tokens=st.sampled_from([1, 9, 40, 100, 10_000]),
    checkpointing=st.booleans(),
    head_rows=st.sampled_from([1, 5, 10_000]),
    temperature=st.sampled_from([1.0, 0.6]),
    loss=st.sampled_from([None, LossConfig(), LossConfig(kl=0.3), LossConfig(entropy=0.2)]),
)
def test_gradients_equal_transformers_in_any_layout(
    models, groups, share, tokens, checkpointing, head_rows, temperature, loss
):
    ours, reference, oracle, oracle_reference = models
    config = TrainerConfig(share_prefixes=share, micro_batch_tokens=tokens)
    reference = reference if loss and loss.kl else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "_LOGITS_PER_CHUNK", 400 * head_rows)
        actual, report = gradients_of(
            ours[checkpointing], groups, config, loss, temperature, reference
        )
    expected, value = oracle_gradients(oracle, groups, loss, temperature, oracle_reference)
    assert_same_gradients(actual, expected)
    assert report.metrics()["loss"] == pytest.approx(value, rel=1e-4, abs=1e-6)


@settings(max_examples=25)
@given(groups=forests(), share=st.booleans(), tokens=st.sampled_from([1, 40, 10_000]))
def test_packed_logits_equal_transformers(models, groups, share, tokens):
    decoder, oracle = models[0][False], models[2]
    for batch in micro_batches(groups, tokens, share):
        logits = decoder.logits(decoder.hidden(batch.tokens, batch.layout))[batch.nodes]
        ids = [torch.tensor(row.ids.array())[None] for row in batch.rows]
        rows = [oracle(i).logits[0, r.targets - 1] for i, r in zip(ids, batch.rows, strict=True)]
        assert_relatively_close(logits, torch.cat(rows))


def test_long_rows_that_need_several_attention_calls(models):
    rng = np.random.default_rng(0)
    prompts = rng.integers(400, size=(2, 120)).tolist()
    groups = [
        [episode_of((prompt, rng.integers(400, size=n).tolist(), n / 50 - 1)) for n in (3, 70, 130)]
        for prompt in prompts
    ]
    actual, _ = gradients_of(models[0][False], groups, TrainerConfig(), LossConfig())
    assert_same_gradients(actual, oracle_gradients(models[2], groups, LossConfig())[0])


@pytest.mark.parametrize("tokens", [1, 4, 100])
@pytest.mark.parametrize("lengths", [[3], [1, 2], [1, 1, 1]])
def test_one_token_of_loss_4_and_three_of_loss_0_have_mean_1(models, lengths, tokens):
    group = [episode_of(([5], [6], -4.0)), *(episode_of(([7], [8] * n, 0.0)) for n in lengths)]
    config = TrainerConfig(micro_batch_tokens=tokens)
    actual, report = gradients_of(models[0][False], [group], config, LossConfig())
    assert report.metrics()["loss"] == pytest.approx(1.0)
    alone = [[episode_of(([5], [6], -1.0))]]
    assert_same_gradients(actual, oracle_gradients(models[2], alone, LossConfig())[0])


def test_editing_one_chat_changes_nothing_in_another(models):
    def logprobs_of_first(other):
        group = [episode_of(([1, 2, 3], [4, 5], 1.0)), episode_of((other, [9, 9], 1.0))]
        (batch,) = micro_batches([group], 100, share=False)
        return head.score(models[0][False], batch, 1.0).logprobs

    before, after = logprobs_of_first([6, 7, 8]), logprobs_of_first([8, 6, 6])
    assert torch.equal(before[:2], after[:2])
    assert not torch.equal(before[2:], after[2:])


def test_nan_and_infinity_at_masked_places_have_no_effect(models):
    decoder = models[0][False]
    groups = [[episode_of(([1, 2, 3], [4, 5], 1.0), ([1, 2, 3, 4, 5, 6, 7], [8], 1.0))]]
    expected, _ = gradients_of(decoder, groups, TrainerConfig(), LossConfig(entropy=0.1))

    def poison(module, inputs, hidden):
        hidden = hidden.clone()
        hidden[0, [0, 4]], hidden[0, [1, 5]] = torch.nan, -torch.inf
        return hidden

    with decoder.module.norm.register_forward_hook(poison):
        actual, _ = gradients_of(decoder, groups, TrainerConfig(), LossConfig(entropy=0.1))
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
