"""FSDP2 over a model's layers."""

from itertools import pairwise
from typing import Any

import torch
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard

from agentrl.model.families.family import Parts


def shard(
    module: Any,
    parts: Parts,
    is_tied: bool,
    dims: Any,
    dtype: torch.dtype,
    offload: bool,
    pins: bool,
) -> None:
    """`dims` is TorchTitan's. Its own function cannot shard experts on torch 2.11."""
    replicas = ["dp_replicate"] if dims.dp_replicate_enabled else []
    dense = dims.get_mesh([*replicas, "fsdp"])
    pinned = CPUOffloadPolicy(pin_memory=pins)

    def unit(
        part: Any, mesh: Any = dense, reshard_after_forward: bool = True, **options: Any
    ) -> None:
        fully_shard(
            part,
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=pinned if offload else OffloadPolicy(),
            reshard_after_forward=reshard_after_forward,
            **options,
        )

    # The head stays whole after the forward pass, since the backward pass begins with it.
    if is_tied:
        unit([parts.embedding, *parts.ending], reshard_after_forward=False)
    else:
        unit(parts.embedding)
        unit(parts.ending, reshard_after_forward=False)
    for layer, experts in zip(parts.layers, parts.experts, strict=True):
        if experts is not None:
            # With more ranks than experts, a cut between experts would leave some only padding.
            cut = Shard(int(dims.dp_shard * dims.cp * dims.tp > experts.num_experts))
            mesh = dims.get_mesh([*replicas, "efsdp"]) if dims.ep_enabled else dense
            unit(experts, mesh, shard_placement_fn=lambda _, cut=cut: cut)
        unit(layer)
    unit(module)
    for part in _units(module):
        part.set_gradient_divide_factor(1.0)  # each token's weight has the divisor in it
        part.set_force_sum_reduction_for_comms(True)  # gloo and HCCL have no scaled sum
    if any(experts is not None for experts in parts.experts):
        # Routing waits for the device, so the host never runs ahead and starts the next gather.
        for before, after in pairwise([parts.embedding, *parts.layers, module.lm_head]):
            before.set_modules_to_forward_prefetch(_units(after))
            after.set_modules_to_backward_prefetch(_units(before))


def _units(module: Any) -> list[FSDPModule]:
    return [part for part in module.modules() if isinstance(part, FSDPModule)]
