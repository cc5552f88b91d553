"""Variable-length attention over packed tokens (T tokens, N heads, H head size)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]

_QUERIES_UNDER_A_WINDOW = 256


class Segment(NamedTuple):
    """The last `queries` tokens of a sequence, and where the keys of all its tokens are."""

    queries: int
    path: Ints


@dataclass(frozen=True)
class Layout:
    """A TND batch. Segment i has queries `cu_q[i]:cu_q[i+1]` and keys `gather[cu_k[i]:cu_k[i+1]]`.

    Attention is causal and aligned at the bottom right: the last query sees every key.
    """

    cu_q: list[int]
    cu_k: list[int]
    gather: Ints
    window: int | None = None
    """A query sees only this many keys, its own among them."""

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

    def own_slots(self) -> Ints:
        """Where each query's own key is."""
        offsets = np.repeat(np.subtract(self.cu_k[1:], self.cu_q[1:]), np.diff(self.cu_q))
        slots: Ints = self.gather[np.arange(self.cu_q[-1]) + offsets]
        return slots

    def within(self, window: int | None) -> "Layout":
        """Under a sliding window, in short segments that gather only the keys that they can see."""
        if window is None or window >= np.diff(self.cu_k).max():
            return self
        most, segments = max(window, _QUERIES_UNDER_A_WINDOW), []
        for queries, (first, end) in zip(
            np.diff(self.cu_q).tolist(), pairwise(self.cu_k), strict=True
        ):
            for start in range(end - queries, end, most):
                stop = min(start + most, end)
                segments.append(
                    Segment(stop - start, self.gather[max(first, start - window + 1) : stop])
                )
        return replace(Layout.of(segments), window=window)

    def padded(self, count: int) -> "Layout":
        """With `count` more tokens, in a segment of their own."""
        if not count:
            return self
        tokens, keys = self.cu_q[-1], self.cu_k[-1]
        gather = np.concatenate([self.gather, tokens + np.arange(count)])
        return Layout([*self.cu_q, tokens + count], [*self.cu_k, keys + count], gather)


def shared_length(first: Ints, second: Ints) -> int:
    """Of what both start with."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Attention for one layout: queries, keys and values before the gather, and the scale."""

KeyValueStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Stores a layer's new keys and values, and returns all that it holds for that layer."""
