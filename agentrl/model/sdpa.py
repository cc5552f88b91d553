"""Variable-length attention from plain SDPA calls, for any device and precision."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from agentrl.model.attention import Ints, Layout

# Small segments share one masked call of up to this many scores, since calls have an overhead.
_SCORES_PER_CALL = 2**16


class _Block(NamedTuple):
    queries: int
    keys: Ints
    mask: Tensor | None
    """Added to the scores. None is plain causal."""


class SdpaAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._cu_q, self._cu_k, self._gather = layout.cu_q, layout.cu_k, layout.gather
        self._device = device
        self._blocks = [self._block(first, stop) for first, stop in self._runs_of_small_segments()]
        keys = np.concatenate([block.keys for block in self._blocks])
        self._keys = torch.as_tensor(keys, device=device)

    def __call__(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float) -> Tensor:
        key_counts = [len(block.keys) for block in self._blocks]
        # One gather and a split: a gather per block would cost a full-size gradient each.
        inputs = zip(
            q_TNH.split([block.queries for block in self._blocks]),
            k_TNH.index_select(0, self._keys).split(key_counts),
            v_TNH.index_select(0, self._keys).split(key_counts),
            strict=True,
        )
        outputs = []
        for block, tensors in zip(self._blocks, inputs, strict=True):
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in tensors)
            mask = None if block.mask is None else block.mask.to(q.dtype)
            output = scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def _runs_of_small_segments(self) -> Iterator[tuple[int, int]]:
        first, count = 0, len(self._cu_q) - 1
        for stop in range(2, count + 1):
            scores = (self._cu_q[stop] - self._cu_q[first]) * (self._cu_k[stop] - self._cu_k[first])
            if scores > _SCORES_PER_CALL and stop - first > 1:
                yield first, stop - 1
                first = stop - 1
        yield first, count

    def _block(self, first: int, stop: int) -> _Block:
        cu_q = [end - self._cu_q[first] for end in self._cu_q[first : stop + 1]]
        cu_k = [end - self._cu_k[first] for end in self._cu_k[first : stop + 1]]
        paths = self._gather[self._cu_k[first] : self._cu_k[stop]]
        if stop - first == 1 and cu_q == cu_k:
            return _Block(cu_q[-1], paths, None)
        # Keys keep the order of their first use, so that sums do not depend on cache slots.
        _, first_use, unique_of = np.unique(paths, return_index=True, return_inverse=True)
        order = np.argsort(first_use)
        column = np.argsort(order)[unique_of]
        mask = np.full((cu_q[-1], len(order)), -np.inf, dtype=np.float32)
        for i in range(stop - first):
            queries, keys = cu_q[i + 1] - cu_q[i], cu_k[i + 1] - cu_k[i]
            visible = np.tri(queries, keys, keys - queries, dtype=bool)
            rows, columns = slice(cu_q[i], cu_q[i + 1]), column[cu_k[i] : cu_k[i + 1]]
            mask[rows, columns] = np.where(visible, np.float32(0), np.float32(-np.inf))
        return _Block(cu_q[-1], paths[first_use[order]], torch.as_tensor(mask, device=self._device))
