"""Variable-length attention over packed tokens (T tokens, N heads, H head size)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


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


@dataclass(frozen=True)
class AttentionInputs:
    attend: Attend
    cache: KeyValueStore | None
    """Without one, the layout's `gather` points into the batch itself."""
