"""The embedded engine's cache for recurrent layers: their states after some of the cached tokens.

A state is as large as hundreds of tokens' keys, so one is kept only where a pass ended or branched.
A sequence that goes on from elsewhere computes its tokens again, from the nearest state before.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from agentrl.engines.token_trie import Node
from agentrl.model.families.family import StateShape

TOKENS_PER_STATE = 256
_FEWEST, _MOST = 64, 1024


def state_bytes(shapes: Mapping[int, StateShape], input_bytes: int) -> int:
    return sum(input_bytes * math.prod(s.history) + 4 * math.prod(s.state) for s in shapes.values())


class RecurrentStates:
    def __init__(
        self,
        shapes: Mapping[int, StateShape],
        cache_tokens: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        count = self._capacity = min(max(cache_tokens // TOKENS_PER_STATE, _FEWEST), _MOST)
        self._pools = {
            layer: (
                torch.empty(count, *shape.history, dtype=dtype, device=device),
                torch.empty(count, *shape.state, device=device),
            )
            for layer, shape in shapes.items()
        }
        self._device = device
        self.most_sequences = count // 4
        """In a pass, each reads one state and writes up to three: at a branch and two ends."""
        self.clear()

    def clear(self) -> None:
        self._rows: OrderedDict[int, int] = OrderedDict()  # by slot, the least recently used first
        self._free = list(range(self._capacity))
        self._in_pass: set[int] = set()
        self._spent: list[int] = []

    def nearest(self, path: Sequence[Node]) -> int:
        """How much of `path` a state covers, one from this pass included."""
        for length in range(len(path), 0, -1):
            if (slot := path[length - 1].slot) in self._in_pass or slot in self._rows:
                return length
        return 0

    def join_pass(self, path: Sequence[Node], start: int, stop: int) -> None:
        """Those tokens are computed next, from the state before them."""
        slots = [node.slot for node in path[start:stop]]
        self._forget(slots)  # a slot may have held another token
        self._in_pass.update(slots)
        if start and (last := path[start - 1]).slot in self._rows:
            self._rows.move_to_end(last.slot)
            self._spent += [last.slot] * (len(last.children) == 1)

    def end_pass(self) -> None:
        """A state that its only sequence has gone on from is the first to go."""
        for slot in filter(self._rows.__contains__, self._spent):
            self._rows.move_to_end(slot, last=False)
        self._in_pass, self._spent = set(), []

    def read(self, layer: int, slots: Sequence[int]) -> tuple[Tensor, Tensor]:
        rows = torch.tensor([self._rows[slot] for slot in slots], device=self._device)
        histories, states = self._pools[layer]
        return histories.index_select(0, rows), states.index_select(0, rows)

    def write(self, layer: int, slots: Sequence[int], history: Tensor, state: Tensor) -> None:
        for slot in slots:
            if slot not in self._rows:
                self._forget([] if self._free else [next(iter(self._rows))])
                self._rows[slot] = self._free.pop()
        rows = torch.tensor([self._rows[slot] for slot in slots], device=self._device)
        for pool, new in zip(self._pools[layer], (history, state), strict=True):
            pool.index_copy_(0, rows, new)

    def _forget(self, slots: Iterable[int]) -> None:
        self._free += [self._rows.pop(slot) for slot in slots if slot in self._rows]
