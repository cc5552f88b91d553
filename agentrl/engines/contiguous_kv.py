"""Attention on a CPU while the same sequences decode step after step.

Gathering their keys from the cache's slots costs more than attending to them. So they are copied
once: what all share, and beside it a row for each sequence, which later steps extend. Shapes are
of L layers, B sequences, S keys, K key heads, G query heads for each of those, and H a head's size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from agentrl.model.attention import Ints, shared_length

STEPS = 32
"""The room in each row."""
# Rows repeat what only some of the sequences share, and are all as long as the longest.
_MAX_COPIES_PER_KEY = 2.5


def worth_copying(paths: Sequence[Ints], most_tokens: int) -> bool:
    shared, longest = _shared_by_all(paths), max(map(len, paths))
    copies = shared + len(paths) * (longest - shared)
    is_compact = copies <= _MAX_COPIES_PER_KEY * len(np.unique(np.concatenate(paths)))
    return is_compact and copies + STEPS * len(paths) <= most_tokens


class ContiguousKV:
    def __init__(self, paths: Sequence[Ints], keys: Tensor, values: Tensor) -> None:
        """`paths` are each sequence's slots in the cache, where all of them must be filled."""
        shared = _shared_by_all(paths)
        self._filled = max(map(len, paths)) - shared
        # Rows end in the same column. Any filled slot will do before their start.
        slots_BS = np.full((len(paths), self._filled + STEPS), paths[0][0])
        self._mask = torch.zeros(len(paths), 1, 1, self._filled + STEPS, dtype=keys.dtype)
        for row, path in enumerate(paths):
            start = self._filled - (len(path) - shared)
            slots_BS[row, start : self._filled] = path[shared:]
            self._mask[row, ..., :start] = -torch.inf
        self._own_LBKSH = [_copied(each, slots_BS) for each in (keys, values)]
        self._shared_L1KSH = [_copied(each, paths[0][None, :shared]) for each in (keys, values)]
        self._layer, self._has_shared = 0, shared > 0
        self.steps_left = STEPS

    def begin_step(self) -> None:
        self._filled += 1
        self.steps_left -= 1

    def store(self, layer: int, k_BKH: Tensor, v_BKH: Tensor) -> tuple[Tensor, Tensor]:
        self._layer = layer
        k_BKSH, v_BKSH = (each[layer].narrow(2, 0, self._filled) for each in self._own_LBKSH)
        k_BKSH[:, :, -1], v_BKSH[:, :, -1] = k_BKH, v_BKH
        return k_BKSH, v_BKSH

    def attend(self, q_BNH: Tensor, k_BKSH: Tensor, v_BKSH: Tensor, scale: float) -> Tensor:
        """Given what `store` has just returned."""
        (rows, key_heads, keys, size), mask = k_BKSH.shape, self._mask
        q_BKGH = q_BNH.contiguous().view(rows, key_heads, -1, size)
        own, own_weight = _flash(q_BKGH, k_BKSH, v_BKSH, attn_mask=mask[..., :keys], scale=scale)
        if not self._has_shared:
            return own.reshape(q_BNH.shape)
        k_1KSH, v_1KSH = (each[self._layer] for each in self._shared_L1KSH)
        queries = q_BKGH.transpose(0, 1).reshape(1, key_heads, -1, size)
        shared, shared_weight = (
            part.reshape(key_heads, rows, q_BKGH.shape[2], -1).transpose(0, 1)
            for part in _flash(queries, k_1KSH, v_1KSH, scale=scale)
        )
        share = (shared_weight - own_weight[..., None]).sigmoid_().to(own.dtype)
        return own.lerp_(shared, share).reshape(q_BNH.shape)


# SDPA's own kernel. It also gives the log of each softmax's denominator, to join two parts by.
_flash = torch._scaled_dot_product_flash_attention_for_cpu


def _copied(cache_LSKH: Tensor, slots_BS: Ints) -> list[Tensor]:
    slots = torch.as_tensor(slots_BS)
    parts = (layer.index_select(0, slots.flatten()) for layer in cache_LSKH)
    return [part.unflatten(0, slots.shape).transpose(1, 2).contiguous() for part in parts]


def _shared_by_all(paths: Sequence[Ints]) -> int:
    return min(shared_length(paths[0], path) for path in paths)
