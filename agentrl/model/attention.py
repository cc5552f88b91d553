"""Variable-length attention over packed tokens (T tokens, N heads, H head size)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Ints = NDArray[np.int64]

# Small segments share one masked call of up to this many scores, since calls have an overhead.
_SCORES_PER_CALL = 2**16


class Segment(NamedTuple):
    """The last `queries` tokens of a sequence, and where the keys of all its tokens are."""

    queries: int
    path: Ints


class _Block(NamedTuple):
    queries: int
    keys: Ints
    mask: Tensor | None
    """Added to the scores. None is plain causal."""


@dataclass(frozen=True)
class Layout:
    """A TND batch. Segment i has queries `cu_q[i]:cu_q[i+1]` and keys `gather[cu_k[i]:cu_k[i+1]]`.

    Attention is causal and aligned at the bottom right: the last query sees every key.
    """

    cu_q: list[int]
    cu_k: list[int]
    gather: Ints

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Layout":
        return cls(
            list(accumulate((segment.queries for segment in segments), initial=0)),
            list(accumulate((len(segment.path) for segment in segments), initial=0)),
            np.concatenate([segment.path for segment in segments]),
        )

    def positions(self) -> Ints:
        """Each query's position in its sequence."""
        queries, keys = np.diff(self.cu_q), np.diff(self.cu_k)
        offsets: Ints = np.repeat(keys - np.array(self.cu_q[1:]), queries)
        return np.arange(self.cu_q[-1]) + offsets

    def attend(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float | None) -> Tensor:
        blocks, gather = self._blocks, self._block_keys
        key_counts = [len(block.keys) for block in blocks]
        # One gather and a split: a gather per block would cost a full-size gradient each.
        inputs = zip(
            q_TNH.split([block.queries for block in blocks]),
            k_TNH.index_select(0, gather).split(key_counts),
            v_TNH.index_select(0, gather).split(key_counts),
            strict=True,
        )
        outputs = []
        for block, tensors in zip(blocks, inputs, strict=True):
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in tensors)
            output = scaled_dot_product_attention(
                q, k, v, block.mask, is_causal=block.mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    @cached_property
    def _blocks(self) -> list[_Block]:
        return [self._block(first, stop) for first, stop in self._runs_of_small_segments()]

    @cached_property
    def _block_keys(self) -> Tensor:
        return torch.from_numpy(np.concatenate([block.keys for block in self._blocks]))

    def _runs_of_small_segments(self) -> Iterator[tuple[int, int]]:
        first, count = 0, len(self.cu_q) - 1
        for stop in range(2, count + 1):
            scores = (self.cu_q[stop] - self.cu_q[first]) * (self.cu_k[stop] - self.cu_k[first])
            if scores > _SCORES_PER_CALL and stop - first > 1:
                yield first, stop - 1
                first = stop - 1
        yield first, count

    def _block(self, first: int, stop: int) -> _Block:
        cu_q = [end - self.cu_q[first] for end in self.cu_q[first : stop + 1]]
        cu_k = [end - self.cu_k[first] for end in self.cu_k[first : stop + 1]]
        paths = self.gather[self.cu_k[first] : self.cu_k[stop]]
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
        return _Block(cu_q[-1], paths[first_use[order]], torch.from_numpy(mask))


KeyValueStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Stores a layer's new keys and values, and returns all that it holds for that layer."""


@dataclass(frozen=True)
class AttentionInputs:
    layout: Layout
    cache: KeyValueStore | None
    """Without one, the layout's `gather` points into the batch itself."""
