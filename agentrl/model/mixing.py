"""The seam through which every layer mixes tokens, in training and in sampling."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from agentrl.model.attention import Attend, KeyValueStore, Layout
from agentrl.model.kernels.selection import Kernels
from agentrl.model.parallel import Mesh
from agentrl.model.recurrence import Recurrence, StateStore

Project = Callable[[Tensor], Tensor]
"""From hidden states to logits, which may be in bf16."""
Read = Callable[[Tensor, Project], Tensor]
"""Given the last hidden states, it runs the head wherever it wants."""


class Cache(NamedTuple):
    """An engine's. Without one, the layout's `gather` points into the batch itself."""

    store: KeyValueStore
    attend: Attend | None = None
    """It replaces the kernel."""
    states: StateStore | None = None


class Mixing:
    """For one batch. Tensors have this rank's tokens, and all heads."""

    def __init__(
        self,
        layout: Layout,
        kernels: Kernels,
        mesh: Mesh,
        device: torch.device,
        cache: Cache | None,
    ) -> None:
        self._layout, self._kernels, self._mesh = layout, kernels, mesh
        self._device, self._cache = device, cache
        self._by_window: dict[int | None, Attend] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None
    ) -> Tensor:
        """Shapes are (tokens, heads, size). A query sees its last `window` keys, its own too."""
        if self._cache is not None:
            k, v = self._cache.store(layer, k, v)
            if self._cache.attend is not None:
                return self._cache.attend(q, k, v, scale)
        if window not in self._by_window:
            kernel = self._kernels.fastest_attention(self._layout.within(window), self._device)
            self._by_window[window] = self._mesh.over_whole_context(kernel)
        return self._by_window[window](q, k, v, scale)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def gated_delta(
        self, layer: int, qkv_TKC: Tensor, taps_WKC: Tensor, gates_TKG2: Tensor, key_size: int
    ) -> Tensor:
        """A causal convolution, SiLU and the gated delta rule, for K key heads.

        A head's channels are its query, its key and its G values. A value head's gates are the
        log of its state's decay, and the rate at which it learns.
        """
        mesh, states = self._mesh, self._cache.states if self._cache else None
        own = mesh.to_heads(qkv_TKC), mesh.own_heads(taps_WKC), mesh.to_heads(gates_TKG2)
        return mesh.to_tokens(self._recurrence(layer, *own, key_size, states), qkv_TKC.shape[1])

    @cached_property
    def _recurrence(self) -> Recurrence:
        return Recurrence(self._layout, self._kernels.delta_rule, self._device)
