import math
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import episode_of, load_decoder, load_oracle, micro_batches, oracle_logprobs
from torch.utils.flop_counter import FlopCounterMode

from agentrl import Ending
from agentrl.config.loss import LossConfig
from agentrl.config.training import TrainerConfig
from agentrl.engines.protocol import Sampling
from agentrl.model.families import native_layers as layers
from agentrl.model.families.native import hugging_face_name
from agentrl.trainer.operations import Operations
from agentrl.trainer.optimizer import schedule
from agentrl.trainer.packing import max_keys, plan_trees
from agentrl.trainer.rows import mini_batch
from agentrl.trainer.trainer import Trainer

PROMPT = list(range(10, 30))


def group_of(prompt=PROMPT, advantages=(1.0, -1.0, 0.5)):
    return [episode_of((prompt, [40 + i, 50, 51], a)) for i, a in enumerate(advantages)]


def snapshot(decoder):
    return {name: weight.detach().clone() for name, weight in decoder.weights().items()}


def test_mini_batches_and_passes_equal_plain_ppo_with_adamw(tiny_model):
    groups = [group_of([10 + i, *PROMPT]) for i in range(3)]
    config = TrainerConfig(
        mini_batch_tasks=2, passes=2, weight_decay=0.1, betas=(0.8, 0.9), max_grad_norm=0.5
    )
    decoder, oracle = load_decoder(tiny_model), load_oracle(tiny_model)
    start = snapshot(decoder)
    report = Trainer(decoder, config, LossConfig(), Sampling(0.8)).update(groups, lr=1e-3)

    def logprobs(turn):
        return oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids, 0.8)

    batches = [[ep.turns[0] for g in part for ep in g] for part in (groups[:2], groups[2:])]
    old = {id(turn): logprobs(turn).detach() for batch in batches for turn in batch}
    decays = [{"params": w, "weight_decay": 0.1 * (w.ndim > 1)} for w in oracle.parameters()]
    adam, norms = torch.optim.AdamW(decays, lr=1e-3, betas=(0.8, 0.9)), []
    for batch in batches * 2:
        ratio = torch.cat([(logprobs(turn) - old[id(turn)]).exp() for turn in batch])
        advantage = torch.tensor([turn.advantage for turn in batch]).repeat_interleave(3)
        (-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5).item())
        adam.step()
        adam.zero_grad()

    assert report.grad_norms == pytest.approx(norms, rel=1e-3)
    assert min(norms) > 0.5 and report.metrics()["clip_fraction"] > 0
    for name, weight in decoder.weights().items():
        expected = oracle.get_parameter(hugging_face_name(name))
        assert (weight - expected).norm() < 1e-2 * (expected - start[name]).norm(), name


def test_counters_agree_with_what_the_layers_and_the_head_are_given(tiny_model, monkeypatch):
    decoder, embedded, projected = load_decoder(tiny_model), [], []
    decoder.module.tok_embeddings.register_forward_hook(lambda _, __, out: embedded.extend(out[0]))
    monkeypatch.setattr(
        layers, "_project", lambda w, hidden: projected.extend(hidden) or hidden @ w.T
    )
    failed = episode_of((PROMPT, [99], 1.0))
    failed.ending = Ending.ENV_ERROR
    groups = [[*group_of(), failed], group_of([7, 8], advantages=(0.0, 0.0))]
    counters = Trainer(decoder, TrainerConfig(), LossConfig()).update(groups, 1e-3).counters
    assert (counters.rows, counters.skipped_rows, counters.scored_tokens) == (3, 2, 0)
    assert (counters.row_tokens, counters.trained_tokens) == (3 * 22, 9)
    assert counters.forward_tokens == len(embedded) == 20 + 3 * 2
    assert counters.head_positions == len(projected) == 1 + 3 * 2


@pytest.mark.parametrize("loss", [LossConfig(entropy=0.1), LossConfig(kl=0.1)])
def test_rows_without_advantage_are_trained_when_another_term_touches_them(loss, tiny_model):
    trainer = Trainer(
        load_decoder(tiny_model),
        TrainerConfig(),
        loss,
        Sampling(),
        lambda: nullcontext(load_decoder(tiny_model)),
    )
    counters = trainer.update([group_of(advantages=(0.0, 0.0))], 1e-3).counters
    assert (counters.rows, counters.skipped_rows) == (2, 0)


def test_operations_are_those_that_torch_counts_in_transformers(tiny_model):
    ids, oracle = list(range(10, 50)), load_oracle(tiny_model)
    with FlopCounterMode(display=False) as counter:
        oracle(torch.tensor([ids[:-1]]), logits_to_keep=10).logits.sum().backward()
    counted = counter.get_flop_counts()["Global"]
    # Its attention multiplies every pair, also the masked ones, in two products and four backward.
    config = oracle.config
    per_pair = 6 * 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    assert counted[torch.ops.aten.bmm] == pytest.approx(39 * 39 * per_pair, rel=0.01)

    trainer = Trainer(load_decoder(tiny_model), TrainerConfig(), LossConfig())
    report = trainer.update([[episode_of((ids[:30], ids[30:], 1.0))]], lr=0)
    assert report.counters.operations == counted[torch.ops.aten.mm] + 39 * 40 // 2 * per_pair
    assert report.mfu > 0 and report.flops > 0


def test_a_window_lowers_the_operations_only_of_the_layers_that_have_it(family_folder):
    model, ids = load_decoder(family_folder("gemma3_text")), list(range(10, 50))
    config, operations = model.family.config, Operations.of(model.family, model.module)
    assert (config.layer_types, config.sliding_window) == (
        ["sliding_attention", "full_attention"],
        9,
    )
    (batch,) = micro_batches([[episode_of((ids[:30], ids[30:], 1.0))]], 64)
    full = torch.ones(39, 39).tril()
    pairs = int(full.sum() + full.triu(-8).sum())
    attention = operations.in_pass(batch, backward=False) - operations.with_weights(39, 10)
    assert attention == pairs * 4 * config.num_attention_heads * config.head_dim


def test_by_default_even_a_long_prompt_is_shared(tiny_model):
    trainer = Trainer(load_decoder(tiny_model, max_context=2048), TrainerConfig(), LossConfig())
    assert trainer.update([group_of([7] * 1100)], 1e-3).counters.forward_tokens == 1100 + 3 * 2


def test_the_planner_cuts_between_groups_and_keeps_its_caps():
    groups = [group_of([i] * 20) for i in range(7)]  # 26 tokens each when shared
    episodes = [episode for group in groups for episode in group]
    np.random.default_rng(0).shuffle(episodes)
    assert [len(b.tokens) for b in micro_batches([episodes], 75)] == [52, 52, 52, 26]

    fan = [episode_of(([1] * 90, [2 + i, 1], 1.0)) for i in range(3000)]
    keys = max(b.layout.cu_k[-1] for b in micro_batches([fan], 2000))
    assert max_keys(2000) - 91 < keys <= max_keys(2000)
    assert max(len(b.layout.cu_q) - 1 for b in micro_batches([fan], 10**6)) == 1024


LENGTHS = st.one_of(st.integers(1, 700), st.sampled_from([255, 256, 257, 512]))


@given(st.lists(st.lists(st.tuples(LENGTHS, LENGTHS, st.integers(1, 2)), min_size=1), min_size=1))
def test_long_rewritten_histories_pack_to_their_trie_and_keep_their_contexts(plans):
    episodes = []
    for plan in plans[:3]:
        turns, history = [], []
        for kept, added, token in plan[:4]:
            context = history[:kept] + [token] * added
            turns.append((context, [3, token], 1.0))
            history = [*context, 3, token]
        episodes.append(episode_of(*turns))
    (batch,) = micro_batches([episodes], 10**6)
    layout, seen = batch.layout, []
    for node, label in zip(batch.nodes, batch.labels, strict=True):
        segment = np.searchsorted(layout.cu_q, node, side="right")
        path = layout.gather[layout.cu_k[segment - 1] : layout.cu_k[segment]]
        seen.append([*batch.tokens[path[path <= node]], label])
    turns = [turn for episode in episodes for turn in episode.turns]
    wanted = [turn.context_ids + turn.sampled_ids[:n] for turn in turns for n in (1, 2)]
    assert sorted(seen) == sorted(wanted)
    prefixes = {bytes(ids[:n]) for ids in wanted for n in range(1, len(ids))}
    assert len(batch.tokens) == len(prefixes)


def test_with_a_row_for_each_turn_a_plans_memory_grows_as_the_tokens_do():
    def peak(turns):
        contexts = ([1] * (1000 * turn) for turn in range(1, turns + 1))
        groups = [[episode_of(*((context, [2, 3], 1.0) for context in contexts))]]
        tracemalloc.start()
        try:
            assert sum(map(len, plan_trees(mini_batch(groups, None).rows, 10**5, True))) == turns
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 5 * peak(10)


def test_a_real_nan_skips_the_update_and_leaves_no_trace(tiny_model):
    hurt, clean = load_decoder(tiny_model), load_decoder(tiny_model)
    trainer = Trainer(hurt, TrainerConfig(), LossConfig())
    counters = trainer.update([group_of(advantages=(1.0, math.nan))], 1e-3).counters
    assert (counters.updates, counters.nonfinite_updates) == (0, 1)
    trainer.update([group_of()], 1e-3)
    Trainer(clean, TrainerConfig(), LossConfig()).update([group_of()], 1e-3)
    assert all(torch.equal(w, clean.weights()[name]) for name, w in hurt.weights().items())


def test_masters_move_under_bf16_compute_and_a_small_rate(tiny_model):
    decoder, dtypes = load_decoder(tiny_model, bf16=True), set()
    decoder.module.layers["0"].attention.register_forward_hook(lambda _, __, y: dtypes.add(y.dtype))
    start, trainer = snapshot(decoder), Trainer(decoder, TrainerConfig(), LossConfig())
    for _ in range(100):
        trainer.update([group_of()], 1e-6)
    assert dtypes == {torch.bfloat16}
    # Norm weights start at 1, where bf16's own step is 4e-3.
    moved = (decoder.weights()["norm.weight"] - start["norm.weight"]).abs()
    assert moved.median().item() == pytest.approx(1e-4, rel=0.25)


def test_the_schedule_equals_transformers_cosine_after_warm_up():
    from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

    config = TrainerConfig(lr=2.0, warmup=0.07, final_lr_ratio=0.1)
    rates = [2 * schedule(config, step, 100) for step in range(1, 101)]
    sgd = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    (factor,) = get_cosine_with_min_lr_schedule_with_warmup(sgd, 7, 100, min_lr_rate=0.1).lr_lambdas
    assert rates[:7] == pytest.approx([2 * step / 7 for step in range(1, 8)])
    assert rates[7:] == pytest.approx([2 * factor(step) for step in range(7, 100)])
    assert {schedule(TrainerConfig(), step, 5) for step in range(1, 6)} == {1.0}


@pytest.mark.parametrize("tokens", [256, 500])
@pytest.mark.parametrize("ending", [[0, 0], [999, 999]], ids=["shortest first", "longest first"])
def test_rows_that_are_long_for_their_micro_batch_still_share(tokens, ending):
    history = list(range(1, 400))
    episode = episode_of(*(([*history[:n], *ending], [7], 1.0) for n in range(300, 340)))
    assert sum(len(batch.tokens) for batch in micro_batches([[episode]], tokens)) < 4 * 400
