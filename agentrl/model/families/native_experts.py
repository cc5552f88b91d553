"""TorchTitan's experts on our kernels, with expert parallelism.

Shapes are of P ranks that divide the experts, and E experts on each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single, wait_tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import silu

from agentrl.model import titan
from agentrl.model.kernels.experts import ExpertKernels


class RoutedExperts(titan.RoutedExperts):  # type: ignore[misc]
    """Of the stock dispatcher it takes only the mesh, since its way to sort cannot be replaced."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.RoutedExperts.Config):  # type: ignore[misc]
        pass

    # TorchTitan's sharding rules refer to these arguments by name.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        x_BLD: Tensor,
        topk_scores_BLK: Tensor,
        topk_expert_ids_BLK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
    ) -> Any:
        experts = partial(self._on_their_ranks, num_local_tokens_per_expert_E)
        inputs = (each.squeeze(0) for each in (x_BLD, topk_expert_ids_BLK, topk_scores_BLK))
        return self.inner_experts.kernels.run(*inputs, experts)[None]

    def _on_their_ranks(self, counts: Tensor, x_RD: Tensor) -> Any:
        if (mesh := self.token_dispatcher.ep_mesh) is None:
            return self.inner_experts(x_RD, counts[None])
        sent_PE = counts.view(mesh.size(), -1)
        received_PE = _exchange(sent_PE, None, None, mesh)
        sent, received = torch.stack([sent_PE, received_PE]).sum(2).tolist()  # the one wait
        y_RD = self.inner_experts(_exchange(x_RD, received, sent, mesh), received_PE)
        return _exchange(y_RD, sent, received, mesh)


def _exchange(rows: Tensor, received: list[int] | None, sent: list[int] | None, mesh: Any) -> Any:
    return wait_tensor(all_to_all_single(rows, received, sent, mesh))


class Experts(titan.GroupedExperts):  # type: ignore[misc]
    """The stock class casts to bf16, for a grouped matmul that only CUDA has."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.GroupedExperts.Config):  # type: ignore[misc]
        kernels: ExpertKernels
        swiglu: Callable[[Tensor, Tensor], Tensor] | None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.kernels, self._swiglu = config.kernels, config.swiglu or _swiglu

    def forward(self, x_RD: Tensor, counts_PE: Tensor) -> Tensor:
        """The rows come sorted by the rank that sent them, and then by expert."""
        ranks, experts = counts_PE.shape
        if not len(x_RD):  # no device's kernels promise to take that
            return self._sorted(ExpertKernels(), _swiglu, x_RD, counts_PE)
        if ranks == 1:
            return self._sorted(self.kernels, self._swiglu, x_RD, counts_PE)
        owners = torch.arange(experts, device=x_RD.device).repeat(ranks)
        chosen_R = owners.repeat_interleave(counts_PE.flatten(), output_size=len(x_RD))
        x_RD, restore = self.kernels.permute(x_RD, chosen_R[:, None])
        return restore(self._sorted(self.kernels, self._swiglu, x_RD, counts_PE), None)

    def _sorted(
        self, kernels: ExpertKernels, swiglu: Callable[..., Tensor], x_RD: Tensor, counts_PE: Tensor
    ) -> Tensor:
        stacks = self.w1_EFD, self.w2_EDF, self.w3_EFD
        gate, down, up = (w.to_local() if isinstance(w, DTensor) else w for w in stacks)
        multiply = kernels.matmul(counts_PE.sum(0))
        return multiply(swiglu(multiply(x_RD, gate), multiply(x_RD, up)), down)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up
