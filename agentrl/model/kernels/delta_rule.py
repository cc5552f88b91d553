"""The gated delta rule over packed sequences, each from a state of its own.

For each token and head, with its query q and key k normalized:

    state = exp(decay) * state
    state = state + rate * outer(k, v - k @ state)
    output = q @ state / sqrt(len(q))

Shapes are of T tokens, N heads, S sequences, C chunks of L tokens, and H a head's size.
"""

import importlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From q, k, v, the decay, the rate and each first state, to the outputs and each last state."""


class ChunkedDeltaRule:
    """In fp32, from operators that any device has."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        own = np.array(lengths)
        # The largest chunks that are at least half full.
        size = next(n for n in (64, 32, 16, 8, 4, 1) if (-(-own // n)).sum() * n <= 2 * own.sum())
        counts, stops = -(-own // size), own.cumsum()
        # With the longest first, those that still have a chunk at a step are the first few.
        order = np.argsort(-counts, kind="stable")
        steps, ranks = np.nonzero(counts[order] > np.arange(counts.max())[:, None])
        self._active: list[int] = np.bincount(steps).tolist()
        owner = order[ranks, None]
        index_CL = (stops - own)[owner] + size * steps[:, None] + np.arange(size)
        index = np.where(index_CL < stops[owner], index_CL, stops[-1]).flatten()
        arrays = index, np.argsort(index, kind="stable")[: stops[-1]], order, np.argsort(order)
        self._index, self._back, self._order, self._unorder = (
            torch.as_tensor(each, device=device) for each in arrays
        )
        self._future = torch.ones(size, size, dtype=torch.bool, device=device).triu(1)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, first_SNHH: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            inputs = _unit(q) * q.shape[2] ** -0.5, _unit(k), v, decay[..., None], rate[..., None]
            chunks = (each.split(self._active) for each in self._solved(*map(self._cut, inputs)))
            state, outputs, finished = first_SNHH.index_select(0, self._order), [], []
            for values, reads, scores, queries, keys, kept in zip(*chunks, strict=True):
                if len(values) < len(state):
                    state, over = state.split([len(values), len(state) - len(values)])
                    finished.append(over)
                written = values - reads @ state
                outputs.append(queries @ state + scores @ written)
                state = torch.addcmul(keys.mT @ written, kept, state)
        output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, self._back)
        return output.type_as(v), torch.cat([state, *finished[::-1]]).index_select(0, self._unorder)

    def _cut(self, x_TNH: Tensor) -> Tensor:
        """As CNLH. The zeros that fill a chunk up leave the state as it is."""
        chunks: Tensor = pad(x_TNH.float(), (0, 0, 0, 0, 0, 1)).index_select(0, self._index)
        return chunks.view(-1, len(self._future), *x_TNH.shape[1:]).transpose(1, 2).contiguous()

    def _solved(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor) -> list[Tensor]:
        """All about each chunk that does not depend on the state before it."""
        total = decay.cumsum(2)
        between = (total - total.mT).masked_fill(self._future, -torch.inf).exp()
        inverse = _invert(((rate * k) @ k.mT * between).tril(-1))
        so_far, whole = total.exp(), total[:, :, -1:]
        return [
            inverse @ (rate * v),
            inverse @ (rate * so_far * k),
            q @ k.mT * between,
            q * so_far,
            k * (whole - total).exp(),
            whole.exp(),
        ]


def _unit(x: Tensor) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class _UnitLowerInverse(torch.autograd.Function):
    """Of the identity plus `lower`, by blocks that double. An NPU has no triangular solver."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        size = lower.shape[-1]
        block = torch.arange(size, device=lower.device)
        inverse = torch.eye(size, device=lower.device).expand_as(lower).contiguous()
        for step in range(size.bit_length() - 1):
            joining = lower * (block[:, None] // 2 == block // 2) * (block[:, None] != block)
            inverse -= inverse @ joining @ inverse if step else joining
            block //= 2
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        transposed: Tensor = ctx.saved_tensors[0].mT
        return -(transposed @ gradient @ transposed)


_invert: Callable[[Tensor], Tensor] = _UnitLowerInverse.apply


class FlaDeltaRule:
    """flash-linear-attention's Triton kernel."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._ends = torch.tensor(list(accumulate(lengths, initial=0)), device=device)
        self._kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, first_SNHH: Tensor
    ) -> tuple[Tensor, Tensor]:
        output, last_SNHH = self._kernel(
            *(each[None] for each in (q, k, v, decay, rate.type_as(q))),
            initial_state=first_SNHH,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=self._ends,
        )
        return output[0], last_SNHH
