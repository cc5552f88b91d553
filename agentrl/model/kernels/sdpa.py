"""Variable-length attention from plain SDPA calls, for any device and precision."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from agentrl.model.attention import Ints, Layout, shared_length

# Small segments share one masked call of up to this many scores, since calls have an overhead.
_SCORES_PER_CALL = 2**15
# A CPU computes masked scores too, so it takes this many queries at a time, with only their keys.
_QUERIES_PER_TILE = 128
# Past this length, its causal kernel skips enough of them on its own.
_LONGEST_TILED_ROW = 1024


class _Tile(NamedTuple):
    """One call: some of a block's queries, and its first keys."""

    queries: int
    keys: int
    mask: Tensor | None
    """What each query sees. None is plain causal."""

    def attend(self, q_TNH: Tensor, k_1KSH: Tensor, v_1KSH: Tensor, scale: float) -> Tensor:
        if self.keys < k_1KSH.shape[2]:
            k_1KSH, v_1KSH = k_1KSH[:, :, : self.keys], v_1KSH[:, :, : self.keys]
        if not q_TNH.is_cpu:  # with a mask or in fp32, CUDA would build all scores of grouped heads
            group = q_TNH.shape[1] // k_1KSH.shape[1]
            k_1KSH, v_1KSH = k_1KSH.repeat_interleave(group, 1), v_1KSH.repeat_interleave(group, 1)
        mask = self.mask
        if mask is not None and mask.is_floating_point():
            mask = mask.to(q_TNH.dtype)
        # A CPU's backward pass gives each thread whole key heads, so an odd count of them goes
        # twice, for half of the queries each.
        is_odd = q_TNH.is_cpu and q_TNH.requires_grad and k_1KSH.shape[1] % 2
        parts = 2 if is_odd and mask is not None and self.queries % 2 == 0 else 1
        output_PNTH = scaled_dot_product_attention(
            q_TNH.unflatten(0, (parts, -1)).transpose(1, 2),
            k_1KSH.expand(parts, -1, -1, -1),
            v_1KSH.expand(parts, -1, -1, -1),
            None if mask is None else mask.view(parts, 1, -1, self.keys),
            is_causal=mask is None,
            scale=scale,
            enable_gqa=True,
        )
        return output_PNTH.transpose(1, 2).flatten(0, 1)


class _Block(NamedTuple):
    """Segments whose keys are gathered together."""

    keys: Ints
    tiles: list[_Tile]


class SdpaAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._cu_q, self._cu_k, self._gather = layout.cu_q, layout.cu_k, layout.gather
        self._device, self._window = device, layout.window
        self._blocks = [self._block(first, stop) for first, stop in self._runs_of_small_segments()]
        self._keys = torch.as_tensor(np.concatenate([b.keys for b in self._blocks]), device=device)
        self._key_counts = [len(block.keys) for block in self._blocks]
        self._query_counts = [tile.queries for block in self._blocks for tile in block.tiles]

    def __call__(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float) -> Tensor:
        queries = iter(q_TNH.contiguous().split(self._query_counts))
        blocks = zip(self._blocks, self._gathered(k_TNH), self._gathered(v_TNH), strict=True)
        return torch.cat(
            [tile.attend(next(queries), k, v, scale) for b, k, v in blocks for tile in b.tiles]
        )

    def _gathered(self, all_TNH: Tensor) -> Iterator[Tensor]:
        if all_TNH.requires_grad:  # a gather for each block would cost a full-size gradient each
            parts = iter(all_TNH.index_select(0, self._keys).split(self._key_counts))
        else:  # only when its turn comes, so that it is read from the processor's cache
            parts = (all_TNH.index_select(0, keys) for keys in self._keys.split(self._key_counts))
        return (part.transpose(0, 1)[None] for part in parts)

    def _runs_of_small_segments(self) -> Iterator[tuple[int, int]]:
        """A run's scores are estimated as if its segments shared just what all start with."""
        first, shared = 0, self._path(0)
        for last in range(1, len(self._cu_q) - 1):
            path = self._path(last)
            shared = shared[: shared_length(shared, path)]
            own_keys = self._cu_k[last + 1] - self._cu_k[first] - (last + 1 - first) * len(shared)
            queries = self._cu_q[last + 1] - self._cu_q[first]
            if queries * own_keys > _SCORES_PER_CALL or queries > _LONGEST_TILED_ROW:
                yield first, last
                first, shared = last, path
        yield first, len(self._cu_q) - 1

    def _path(self, segment: int) -> Ints:
        return self._gather[self._cu_k[segment] : self._cu_k[segment + 1]]

    def _block(self, first: int, stop: int) -> _Block:
        cu_q = [end - self._cu_q[first] for end in self._cu_q[first : stop + 1]]
        cu_k = [end - self._cu_k[first] for end in self._cu_k[first : stop + 1]]
        paths, on_cpu = (
            self._gather[self._cu_k[first] : self._cu_k[stop]],
            self._device.type == "cpu",
        )
        is_causal = stop - first == 1 and cu_q == cu_k and cu_k[-1] <= (self._window or cu_k[-1])
        if is_causal and (cu_q[-1] > _LONGEST_TILED_ROW or not on_cpu):
            return _Block(paths, [_Tile(cu_q[-1], cu_k[-1], None)])
        # Keys keep the order of their first use, so that sums do not depend on cache slots.
        _, first_use, unique_of = np.unique(paths, return_index=True, return_inverse=True)
        order = np.argsort(first_use)
        column = np.argsort(order)[unique_of]
        visible = np.zeros((cu_q[-1], len(order)), dtype=bool)
        for (q_start, q_stop), (k_start, k_stop) in zip(
            pairwise(cu_q), pairwise(cu_k), strict=True
        ):
            queries, keys = q_stop - q_start, k_stop - k_start
            causal = np.tri(queries, keys, keys - queries, dtype=bool)
            if self._window is not None:
                causal &= ~np.tri(queries, keys, keys - queries - self._window, dtype=bool)
            visible[q_start:q_stop, column[k_start:k_stop]] = causal
        # The first tile takes the remainder, since it has the fewest keys.
        ends = range(len(visible) - _QUERIES_PER_TILE, _QUERIES_PER_TILE // 3, -_QUERIES_PER_TILE)
        tiles = np.split(visible, sorted(ends) if on_cpu else [])
        return _Block(paths[first_use[order]], list(map(self._tile, tiles)))

    def _tile(self, visible: np.ndarray) -> _Tile:
        keys = 1 + int(np.flatnonzero(visible.any(axis=0))[-1])
        # An NPU builds the whole score matrix unless the mask is bool. A CPU would turn a bool mask
        # into floats, and keep those, in each layer.
        mask = np.ascontiguousarray(visible[:, :keys])
        if self._device.type == "cpu":
            mask = np.where(mask, np.float32(0), np.float32(-np.inf))
        return _Tile(len(visible), keys, torch.as_tensor(mask, device=self._device))
