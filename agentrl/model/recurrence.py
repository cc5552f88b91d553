"""Gated DeltaNet on a prefix tree: a branch starts from its parent's state and last inputs.

The batch is cut into chains, the stretches of tokens between branch points. Chains that have as
many ancestors form a level, which is one call of the kernel. Shapes are as in `Mixing`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from agentrl.model.attention import Ints, Layout
from agentrl.model.kernels.delta_rule import DeltaRule


class StateStore(Protocol):
    """For each of some cache slots: the convolution's inputs up to it, and the state after it."""

    def read(self, layer: int, slots: Sequence[int]) -> tuple[Tensor, Tensor]: ...

    def write(self, layer: int, slots: Sequence[int], history: Tensor, state: Tensor) -> None: ...


class _Level(NamedTuple):
    tokens: int
    parents: Tensor
    """Each chain's place in the level before. The first level's are among the resumed states."""
    rule: DeltaRule


class Recurrence:
    def __init__(
        self,
        layout: Layout,
        kernel: Callable[[Sequence[int], torch.device], DeltaRule],
        device: torch.device,
    ) -> None:
        self._device, self._starts = device, np.array(layout.cu_q[:-1])
        self._count, slots = layout.cu_q[-1], layout.own_slots()
        self._before, self._resumed = _predecessors(layout, slots)
        cuts = np.union1d(layout.cu_q, self._before[self._starts].clip(min=-1) + 1)
        firsts, lengths = cuts[:-1], np.diff(cuts)
        parents = self._before[firsts]
        parent_chains = np.searchsorted(firsts, parents, side="right") - 1
        depths, places = np.zeros_like(firsts), np.zeros_like(firsts)
        for chain in np.flatnonzero(parents >= 0):
            depths[chain] = depths[parent_chains[chain]] + 1
        self._levels = []
        for depth in range(depths.max() + 1):
            own = np.flatnonzero(depths == depth)
            places[own] = np.arange(len(own))
            sources = places[parent_chains[own]] if depth else -1 - parents[own]
            rule = kernel(lengths[own].tolist(), device)
            self._levels.append(_Level(lengths[own].sum(), self._on_device(sources), rule))
        self._order = np.argsort(np.repeat(depths, lengths), kind="stable")
        self._back = self._on_device(np.argsort(self._order))
        self._lasts = (cuts[1:] - 1)[np.argsort(depths, kind="stable")]
        self._last_slots: list[int] = slots[self._lasts].tolist()
        self._gathers: dict[int, list[Tensor]] = {}

    def __call__(
        self,
        layer: int,
        qkv_TKC: Tensor,
        taps_WKC: Tensor,
        gates_TKG2: Tensor,
        key_size: int,
        states: StateStore | None,
    ) -> Tensor:
        reach, (heads, group) = len(taps_WKC) - 1, gates_TKG2.shape[1:3]
        value_size = (qkv_TKC.shape[2] - 2 * key_size) // group
        history = qkv_TKC.new_zeros(1, reach, *qkv_TKC.shape[1:])
        state = gates_TKG2.new_zeros(1, heads * group, key_size, value_size)
        if self._resumed:
            assert states is not None
            known = states.read(layer, self._resumed)
            history, state = torch.cat([history, known[0]]), torch.cat([state, known[1]])
        if reach not in self._gathers:
            self._gathers[reach] = list(map(self._on_device, self._plan_convolution(reach)))
        spread, outputs, endings, order = self._gathers[reach]

        inputs_LKC = torch.cat([history.flatten(0, 1), qkv_TKC]).index_select(0, spread)
        count, taps_WKC = len(inputs_LKC) - reach, taps_WKC.to(qkv_TKC.dtype).float()
        mixed = inputs_LKC[:count] * taps_WKC[0]
        for shift in range(1, reach + 1):
            mixed = mixed.addcmul(inputs_LKC[shift : shift + count], taps_WKC[shift])
        mixed = silu(mixed.index_select(0, outputs)).to(qkv_TKC.dtype)

        q, k, v = mixed.split([key_size, key_size, group * value_size], dim=2)
        q, k = (each[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for each in (q, k))
        gates = gates_TKG2.index_select(0, order).flatten(1, 2).unbind(2)
        columns = q, k, v.reshape(len(v), -1, value_size), *gates
        parts = (each.split([level.tokens for level in self._levels]) for each in columns)
        results, finals = [], []
        for level, *own in zip(self._levels, *parts, strict=True):
            result, state = level.rule(*own, state.index_select(0, level.parents))
            results.append(result)
            if states is not None:
                finals.append(state)
        if states is not None:
            states.write(layer, self._last_slots, inputs_LKC[endings], torch.cat(finals))
        return torch.cat(results).index_select(0, self._back).view(len(v), heads, -1)

    def _plan_convolution(self, reach: int) -> list[Ints]:
        """Each segment is laid out after the `reach` inputs before it. Returns where those come
        from, the outputs in the levels' order, each chain's last inputs, and that order."""
        past = reach * (1 + len(self._resumed))
        of_tokens = np.where(self._before >= 0, past + self._before, -reach * self._before - 1)
        # What lies before a history is never read.
        before = np.concatenate([np.arange(past) - 1, of_tokens])
        earlier = [past + self._starts]
        for _ in range(reach):
            earlier.insert(0, before[earlier[0]])
        tokens, leads = np.arange(self._count), np.stack(earlier[:-1], axis=1).flatten()
        spread = np.insert(past + tokens, self._starts.repeat(reach), leads)
        places = tokens + reach * np.searchsorted(self._starts, tokens, side="right")
        endings = places[self._lasts, None] + np.arange(1 - reach, 1)
        return [spread, places[self._order] - reach, endings, self._order]

    def _on_device(self, array: Ints) -> Tensor:
        return torch.as_tensor(array, device=self._device)


def _predecessors(layout: Layout, slots: Ints) -> tuple[Ints, list[int]]:
    """The token before each, and the slots before the batch that sequences go on from.

    A sequence's first token has -1, and one that goes on from the i-th of those slots has -2 - i.
    """
    before, resumed = np.arange(len(slots)) - 1, dict[int, int]()
    in_batch = dict(zip(slots.tolist(), range(len(slots)), strict=True))
    for segment, start in enumerate(layout.cu_q[:-1]):
        place = layout.cu_k[segment + 1] - (layout.cu_q[segment + 1] - start) - 1
        if place < layout.cu_k[segment]:
            before[start] = -1
        elif (slot := int(layout.gather[place])) in in_batch:
            before[start] = in_batch[slot]
        else:
            before[start] = -2 - resumed.setdefault(slot, len(resumed))
    return before, list(resumed)
