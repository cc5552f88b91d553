"""`--dry-run`'s estimate against a trace of the trainer, at each recipe's widths and world size."""

import host_operators  # noqa: F401  it lets the real operators run without a device
import pytest
from tracing import peak_bytes

from agentrl.config.loading import load_recipe, shipped_recipes
from agentrl.engines.protocol import Sampling
from agentrl.model.families import family_of
from agentrl.preflight.memory_estimate import TrainerEstimate
from agentrl.run.runtime import max_context
from agentrl.trainer.rank import RankSetup
from benchmarks.made_up_episodes import full_micro_batches
from benchmarks.model_shapes import config_of

LARGE = [name for name in shipped_recipes() if "qwen" in name]
CAPACITY = 64 * 2**30


def estimate_over_trace(name, kind, layers, kinds=None, **changes):
    """With the micro-batch that the whole model gets on a device of 64 GiB."""
    changes["trainer.mini_batch_tasks"] = None
    recipe = load_recipe(name, changes)
    whole = family_of(config_of(recipe.model.path))
    context = max_context(recipe, whole.config)
    tokens = TrainerEstimate.of(recipe, whole, kind, context, False, CAPACITY).micro_batch_tokens

    recipe = load_recipe(name, changes | {"trainer.micro_batch_tokens": tokens})
    family = family_of(config_of(recipe.model.path, num_hidden_layers=layers, layer_types=kinds))
    estimate = TrainerEstimate.of(recipe, family, kind, context, False, CAPACITY)
    groups = full_micro_batches(2 * recipe.trainer.parallel.fsdp, tokens, context, 1000)
    sampling = Sampling.of(recipe.rollout)
    setup = RankSetup(recipe.model, recipe.trainer, recipe.loss, context, sampling=sampling)
    return sum(estimate.parts.values()) / peak_bytes(setup, family, kind, groups)


@pytest.mark.parametrize("kind", ["npu", "cuda"])
@pytest.mark.parametrize("name", [name for name in LARGE if "3.5" not in name])
def test_each_large_recipe(name, kind):
    assert 1 <= estimate_over_trace(name, kind, layers=2) <= 1.2


@pytest.mark.parametrize("name", [name for name in LARGE if "3.5" in name])
def test_each_recipe_with_recurrent_layers(name):
    """With a layer of each kind. The devices differ only in their attention."""
    kinds = ["linear_attention", "full_attention"]
    assert 1 <= estimate_over_trace(name, "npu", layers=2, kinds=kinds) <= 1.2


@pytest.mark.parametrize(
    ("name", "layers", "changes"),
    [
        ("wordle/qwen3-1.7b", 14, {"parallel.fsdp": 1}),
        ("wordle/qwen3-1.7b", 14, {"parallel.fsdp": 1, "activation_checkpointing": False}),
        ("math/dapo-qwen3-8b", 4, {"activation_checkpointing": False}),
        ("math/dapo-qwen3-8b", 2, {"parallel.fsdp": 4, "parallel.tensor": 2}),
    ],
    ids=str,
)
def test_settings_that_no_recipe_has(name, layers, changes):
    changes = {f"trainer.{key}": value for key, value in changes.items()}
    assert 1 <= estimate_over_trace(name, "npu", layers, **changes) <= 1.2
