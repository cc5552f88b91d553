"""The bytes on each device, from the model's config alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch

from agentrl.config.cluster import DeviceKind
from agentrl.config.engine import EngineConfig
from agentrl.config.schema import Recipe
from agentrl.engines.recurrent_states import state_bytes
from agentrl.engines.vllm.launch import memory_share
from agentrl.errors import InputError
from agentrl.model.building import Build, skeleton
from agentrl.model.devices.backend import device_count
from agentrl.model.families import Family
from agentrl.model.parameters import Parameters
from agentrl.trainer.memory import RESERVE, Footprint

_ASSUMED_CAPACITY = 64 * 2**30


def device_capacity(device: DeviceKind) -> tuple[int, str]:
    """An accelerator's bytes, and how they are known."""
    if device == "cpu" or not device_count(device):
        return _ASSUMED_CAPACITY, "assumed, since this machine has none"
    properties = torch.get_device_module(device).get_device_properties(0)
    return properties.total_memory, "as on this machine"


@dataclass(frozen=True)
class TrainerEstimate:
    """For one rank, at the peak of a micro-batch whose rows fill the context."""

    parameters: Parameters
    micro_batch_tokens: int
    parts: dict[str, float]
    on_host: dict[str, float]
    checkpoint: float
    """Its part of one, which it copies to the host if there is room."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        family: Family,
        device: DeviceKind,
        context: int,
        has_critic: bool,
        capacity: float | None,
        teachers: Iterable[Family] = (),
    ) -> Self:
        """`capacity` is the device's memory. A CPU has None."""
        trainer, offload = recipe.trainer, recipe.trainer.offload
        parameters = Parameters.of(family, skeleton(family, Build(2, lora=trainer.lora)))
        shards = trainer.parallel.ranks // trainer.parallel.replicas
        copies, has_reference = 2 if has_critic else 1, recipe.loss.kl and trainer.lora is None
        state = {
            "weights": 4 * parameters.total * copies / shards,
            "AdamW": 8 * parameters.trained * copies / shards,
            "reference": 4 * parameters.total / shards if has_reference else 0,
            "teachers": sum(4 * Parameters.of(t, skeleton(t, Build(2))).total for t in teachers)
            / shards,
        }
        # A reference that is fetched only to score takes the place of the gradients.
        is_away = {"weights": False, "AdamW": offload.optimizer, "reference": offload.reference}
        is_away["teachers"] = offload.reference
        on_host = {
            name: size for name, size in state.items() if offload.parameters or is_away[name]
        }
        resting = {name: size for name, size in state.items() if name not in on_host}
        if offload.parameters:
            on_host["gradients"] = 4 * parameters.trained / shards
        free = None if capacity is None else (1 - RESERVE) * capacity - sum(resting.values())
        footprint = Footprint(family, parameters, trainer, device)
        tokens = footprint.micro_batch_tokens(context, free)
        # A longer row goes alone.
        peak = footprint.peak(max(tokens, context), context)
        checkpoint = 12 * parameters.trained * copies / trainer.parallel.ranks
        return cls(parameters, tokens, resting | peak, on_host, checkpoint)


def engine_bytes(
    recipe: Recipe, family: Family, parameters: Parameters, device: str, context: int
) -> dict[str, float]:
    """On one of a vLLM server's devices."""
    size, devices = 2 if recipe.trainer.uses_bf16(device) else 4, recipe.engine.tensor_parallel
    key_heads, cache = max(1, family.heads.keys // devices), family.cache
    keys = size * context * len(cache.attention_layers) * key_heads * family.heads.size
    states = state_bytes(cache.recurrent_layers, size) / devices
    return {
        "weights": size * parameters.total / devices,
        "cache of one full context": 2 * keys + states,
    }


def require_engines_room(
    engine: EngineConfig, parts: dict[str, float], device: DeviceKind, colocated: bool
) -> None:
    """`parts` is what `engine_bytes` gives. vLLM does not start with less."""
    share, (capacity, source) = memory_share(engine, colocated), device_capacity(device)
    if (needed := sum(parts.values())) > share * capacity:
        apart = ", or give the engine devices of its own in cluster.placement" if colocated else ""
        raise InputError(
            f"vLLM needs {needed / 2**30:.1f} GiB on each device, of which "
            f"{parts['weights'] / 2**30:.1f} are weights. Its share is {share:g} of a device of "
            f"{capacity / 2**30:.0f} GiB ({source}). Raise engine.tensor_parallel "
            f"({engine.tensor_parallel}) or engine.memory_share{apart}."
        )
