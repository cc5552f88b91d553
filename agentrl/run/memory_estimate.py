"""The bytes on each device, from the model's config alone."""

from dataclasses import dataclass
from typing import Any, Self

from agentrl.config.cluster import DeviceKind
from agentrl.config.schema import Recipe
from agentrl.model.building import Build, skeleton
from agentrl.model.files import head_size
from agentrl.trainer.memory import RESERVE, Footprint, Parameters


@dataclass(frozen=True)
class TrainerEstimate:
    """For one rank, at the peak of a micro-batch whose rows fill the context."""

    parameters: Parameters
    micro_batch_tokens: int
    parts: dict[str, float]

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        config: Any,
        device: DeviceKind,
        context: int,
        has_critic: bool,
        capacity: float | None,
    ) -> Self:
        """`capacity` is the device's memory. A CPU has None."""
        trainer, offload = recipe.trainer, recipe.trainer.offload
        parameters = Parameters.of(skeleton(config, Build(2, lora=trainer.lora)))
        shards = trainer.parallel.ranks // trainer.parallel.replicas
        held = 0 if offload.parameters else (2 if has_critic else 1) / shards
        has_reference = bool(recipe.loss.kl) and trainer.lora is None
        # One that is fetched only to score takes the place of the gradients, which come later.
        keeps_reference = has_reference and not (offload.parameters or offload.reference)
        resting = {
            "weights": 4 * parameters.total * held,
            "AdamW": 0 if offload.optimizer else 8 * parameters.trained * held,
            "reference": 4 * parameters.total / shards if keeps_reference else 0,
        }
        free = None if capacity is None else (1 - RESERVE) * capacity - sum(resting.values())
        footprint = Footprint(config, parameters, trainer, device)
        tokens = footprint.micro_batch_tokens(context, free)
        # A longer row goes alone.
        return cls(parameters, tokens, resting | footprint.peak(max(tokens, context), context))


def engine_bytes(
    recipe: Recipe, config: Any, parameters: Parameters, device: str, context: int
) -> dict[str, float]:
    """On one of a vLLM server's devices."""
    size, devices = 2 if recipe.trainer.uses_bf16(device) else 4, recipe.engine.tensor_parallel
    key_heads = max(1, config.num_key_value_heads // devices)
    return {
        "weights": size * parameters.total / devices,
        "cache of one full context": (
            size * context * 2 * config.num_hidden_layers * key_heads * head_size(config)
        ),
    }
