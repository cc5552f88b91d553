"""A rank's place among the others, and the collectives that TorchTitan does not provide."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.functional import pad

from agentrl.config.training import ParallelConfig
from agentrl.model import titan
from agentrl.model.attention import Attend

T = TypeVar("T")


class Mesh:
    """With `degrees`, the default process group must exist. Without, this is the only rank."""

    def __init__(self, degrees: ParallelConfig | None = None, device_kind: str = "cpu") -> None:
        self.degrees = degrees or ParallelConfig()
        self.dims: Any = None
        self.rank = self.data_rank = self.context_rank = 0
        self.data_ranks = self.degrees.replicas * self.degrees.fsdp
        self._data: Any = None
        self._context: Any = None
        if degrees is None:
            return
        titan.use_device(device_kind)
        self.rank = dist.get_rank()
        self.dims = titan.ParallelDims(
            dp_replicate=degrees.replicas,
            dp_shard=degrees.fsdp,
            cp=degrees.context,
            tp=degrees.tensor,
            pp=1,
            ep=degrees.expert,
            world_size=degrees.ranks,
            spmd_backend="partial_dtensor",
        )
        if (data := self.dims.get_optional_mesh("batch")) is not None:
            self._data, self.data_rank = data.get_group(), data.get_local_rank()
        if (context := self.dims.get_optional_mesh("cp")) is not None:
            self._context, self.context_rank = context.get_group(), context.get_local_rank()

    def from_data_ranks(self, own: T) -> list[T]:
        """What each of the ranks that have different rows passes, in their order."""
        gathered = [own] * self.data_ranks
        if self._data is not None:
            dist.all_gather_object(gathered, own, self._data)
        return gathered

    def from_all_ranks(self, own: T) -> list[T]:
        """What each rank passes, in their order."""
        gathered = [own] * self.degrees.ranks
        if len(gathered) > 1:
            dist.all_gather_object(gathered, own)
        return gathered

    def least(self, own: float) -> float:
        """Of what all ranks pass."""
        smallest = torch.tensor(own, dtype=torch.float64)
        if self.dims is not None:
            dist.all_reduce(smallest, dist.ReduceOp.MIN)
        return smallest.item()

    def totals(self, own: Sequence[float]) -> list[float]:
        """Of what all ranks pass."""
        if self.dims is None:
            return list(own)
        dist.all_reduce(sums := torch.tensor(own, dtype=torch.float64))
        return sums.tolist()

    def over_whole_context(self, attend: Attend) -> Attend:
        return attend if self._context is None else partial(self._ulysses, attend)

    def to_heads(self, all_TK: Tensor) -> Tensor:
        """Trade this rank's tokens of all K heads for all tokens of its own heads."""
        if self._context is None:
            return all_TK
        return _exchange(self._by_rank(all_TK).transpose(0, 1), self._context).flatten(0, 1)

    def to_tokens(self, own_TK: Tensor, heads: int) -> Tensor:
        """The way back, to the first `heads` of all."""
        if self._context is None:
            return own_TK
        all_RTK = _exchange(own_TK.unflatten(0, (self.degrees.context, -1)), self._context)
        return all_RTK.transpose(0, 1).flatten(1, 2)[:, :heads]

    def own_heads(self, weight_WK: Tensor) -> Tensor:
        """The part of a weight that goes with `to_heads`."""
        return (
            weight_WK if self._context is None else self._by_rank(weight_WK)[:, self.context_rank]
        )

    def sum_over_context(self, part: Tensor) -> Tensor:
        """Every context rank computes the same loss from the sum, and gets its part's gradient."""
        if self._context is None:
            return part
        total = part.detach().clone()
        dist.all_reduce(total, group=self._context)
        return total + (part - part.detach())

    def _by_rank(self, all_TK: Tensor) -> Tensor:
        """Empty heads fill up the ranks."""
        ranks = self.degrees.context
        padding = (0, 0) * (all_TK.ndim - 2) + (0, -all_TK.shape[1] % ranks)
        return pad(all_TK, padding).reshape(len(all_TK), ranks, -1, *all_TK.shape[2:])

    def _ulysses(
        self, attend: Attend, q_TNH: Tensor, k_TKH: Tensor, v_TKH: Tensor, scale: float
    ) -> Tensor:
        """A key head (K) travels with its group of query heads (G)."""
        parts = q_TNH.unflatten(1, (k_TKH.shape[1], -1)), k_TKH[:, :, None], v_TKH[:, :, None]
        own_TKGH = self.to_heads(torch.cat(parts, dim=2))
        q_TKGH, k_TK1H, v_TK1H = own_TKGH.split([part.shape[2] for part in parts], dim=2)
        own_TNH = attend(q_TKGH.flatten(1, 2), k_TK1H[:, :, 0], v_TK1H[:, :, 0], scale)
        return self.to_tokens(own_TNH, q_TNH.shape[1])


class _AllToAll(torch.autograd.Function):
    """Slice i of the first dimension goes to rank i. The operation is its own inverse."""

    @staticmethod
    def forward(ctx: Any, sent: Tensor, group: Any) -> Tensor:
        ctx.group, sent = group, sent.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _exchange(gradient, ctx.group), None


_exchange: Callable[[Tensor, Any], Tensor] = _AllToAll.apply


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory and outside autograd."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def local_region(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    place = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(slice(start, start + size) for size, start in zip(*place, strict=True))


def whole(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Every rank must ask, in the same order."""
    shard = local(tensor).to(device, dtype)
    if not isinstance(tensor, DTensor):
        return shard
    layout = tensor.device_mesh, tensor.placements
    return DTensor.from_local(
        shard, *layout, shape=tensor.shape, stride=tensor.stride()
    ).full_tensor()


def on_shards(kernel: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Tensor:
    """Run a kernel that knows no DTensor, and whose output is laid out as its first input."""
    if not isinstance(first, DTensor):
        return kernel(first, *others)

    def shard(other: Tensor) -> Tensor:
        assert isinstance(other, DTensor)
        # What is replicated beside a sharded input gets a part of its gradient on each rank.
        shared = other.placements != first.placements
        return other.to_local(grad_placements=[Partial()] if shared else None)

    output = kernel(first.to_local(), *map(shard, others))
    return DTensor.from_local(output, first.device_mesh, first.placements)
