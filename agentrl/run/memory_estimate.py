"""A rough count of the bytes on each device, from the model's config alone."""

from typing import Any

from agentrl.config.schema import Recipe
from agentrl.model.building import Build, skeleton
from agentrl.model.files import expert_count, head_size
from agentrl.trainer.head import logits_per_chunk
from agentrl.trainer.packing import KEYS_PER_QUERY_TOKEN


def parameter_counts(recipe: Recipe, config: Any) -> tuple[int, int]:
    """All of them, and those that are trained."""
    weights = list(skeleton(config, Build(2, lora=recipe.trainer.lora)).parameters())
    return sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)


def trainer_bytes(
    recipe: Recipe, config: Any, device: str, tokens: int, context: int, has_critic: bool
) -> dict[str, float]:
    """On one rank, at the peak of a micro-batch of `tokens` whose rows fill the `context`."""
    trainer, degrees, offload = recipe.trainer, recipe.trainer.parallel, recipe.trainer.offload
    total, trained = parameter_counts(recipe, config)
    shards, size = degrees.ranks // degrees.replicas, 2 if trainer.uses_bf16(device) else 4
    held = 0 if offload.parameters else (2 if has_critic else 1) / shards
    reference_is_away = offload.parameters or offload.reference
    keeps_reference = recipe.loss.kl and trainer.lora is None and not reference_is_away

    width, layers, head = config.hidden_size, config.num_hidden_layers, head_size(config)
    inner = config.intermediate_size
    if expert_count(config):
        inner = config.moe_intermediate_size * config.num_experts_per_tok
    query_width, key_width = config.num_attention_heads * head, config.num_key_value_heads * head
    # Each row of a group gathers the shared keys again.
    sharing = recipe.rollout.group_size * context if trainer.share_prefixes else 0
    keys = min(max(tokens, sharing), KEYS_PER_QUERY_TOKEN * tokens)
    layer = (
        tokens * (6 * width + 4 * query_width + 4 * key_width + 4 * inner) + 2 * keys * key_width
    )
    kept = (
        layers * tokens * width + 2 * layer if trainer.activation_checkpointing else layers * layer
    )
    embedding = config.vocab_size * width
    # The head, and two layers, are whole at once. Their gradients wait in fp32.
    gathered = (embedding + 2 * (total - embedding) / layers / degrees.expert) * (size + 4)
    return {
        "weights": 4 * total * held,
        "gradients": 4 * trained * held,
        "AdamW": 0 if offload.optimizer else 8 * trained * held,
        "reference": 4 * total / shards if keeps_reference else 0,
        "gathered weights": gathered / degrees.tensor if shards > 1 or offload.parameters else 0,
        "activations": size * kept / (degrees.context * degrees.tensor),
        "logits": 4 * 4 * min(logits_per_chunk(device), tokens * config.vocab_size),
    }


def engine_bytes(recipe: Recipe, config: Any, device: str, context: int) -> dict[str, float]:
    """On one of a vLLM server's devices."""
    size, devices = 2 if recipe.trainer.uses_bf16(device) else 4, recipe.engine.tensor_parallel
    key_heads = max(1, config.num_key_value_heads // devices)
    return {
        "weights": size * parameter_counts(recipe, config)[0] / devices,
        "cache of one full context": (
            size * context * 2 * config.num_hidden_layers * key_heads * head_size(config)
        ),
    }
