"""Models and episodes for several ranks, and the check that they train as one process does."""

import numpy as np
import pytest
from ranks import train
from routes import with_routing
from support import MOE, episode_of, write_model

from agentrl.config.loss import LossConfig
from agentrl.episode import played_turns

MODELS = {
    "untied": ("qwen3", {"head_dim": 8, "pad_token_id": 390}),
    "tied": ("qwen2", {"tie_word_embeddings": True, "vocab_size": 401}),
    "three-heads": (
        "llama",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36},
    ),
    "experts": ("qwen3_moe", MOE),
}
# Two passes, so that the second has ratios and clipping to get right.
LOSSES = {
    "token": LossConfig(kl=0.3, entropy=0.1),
    "sequence": LossConfig(policy="gspo", clip_low=0.3, clip_high=0.3, aggregation="episode_mean"),
}
LORA = {"lora": {"rank": 3}}
OFFLOAD = {"offload": {"parameters": True, "optimizer": True, "reference": True}}


def make_groups():
    """Shared prompts, rows of many lengths, and episodes that span several rows."""
    rng, groups = np.random.default_rng(0), []
    for prompt_length in (11, 30):
        prompt, group = [390, *rng.integers(400, size=prompt_length).tolist()], []
        for length in (1, 7, 13):
            first, second = (rng.integers(400, size=n).tolist() for n in (length, 4))
            rewritten = [*prompt[:5], 3]
            turns = (prompt, first), ([*prompt, *first, 8, 9], second), (rewritten, first)
            group.append(episode_of(*((*turn, rng.normal()) for turn in turns)))
        groups.append(group)
    # For a mixture of experts, one group has an engine's choices, which leave some experts idle.
    with_routing(played_turns(groups[1:]), [4, 2])
    for turn in played_turns(groups[1:]):
        turn.routing[: turn.kept == 0] = 0  # but not for the token that both groups start with
    return groups


def write_models(folder, tokenizer_from):
    return {
        name: write_model(folder / name, tokenizer_from, kind, **fields)
        for name, (kind, fields) in MODELS.items()
    }


def assert_like_one_process(on_all, folder, trainer, loss, groups, *more, tolerance=1e-4):
    common = {"passes": 2, "max_grad_norm": None} | {
        key: trainer[key] for key in trainer.keys() & {"lora", "mini_batch_tasks", "share_prefixes"}
    }
    expected, metrics, assessed = train(folder, common, loss, groups, *more)
    sharded = {"micro_batch_tokens": 60} | common | trainer
    for steps, own_metrics, own_assessed in on_all(train, folder, sharded, loss, groups, *more):
        assert len(steps) == len(expected) >= 2
        for found, wanted in zip(steps, expected, strict=True):
            scale = max(np.abs(gradient).max() for gradient in wanted.values())
            assert found.keys() == wanted.keys() and scale > 0
            for name, gradient in wanted.items():
                size = max(np.abs(gradient).max(), 1e-2 * scale)  # some cancel out, to rounding
                assert np.abs(found[name] - gradient).max() <= tolerance * size, name
        for name in ("loss", "grad_norm", "entropy", "ratio", "trainer/trained_tokens"):
            assert own_metrics[name] == pytest.approx(metrics[name], rel=tolerance, abs=1e-6), name
        for name in (name for name in metrics if "routing" in name):
            if trainer.get("share_prefixes") is False:  # else the packing decides what is counted
                assert own_metrics[name] == pytest.approx(metrics[name]), name
        for own, wanted in zip(own_assessed, assessed, strict=True):
            assert np.allclose(own, wanted, rtol=tolerance, atol=1e-5)
