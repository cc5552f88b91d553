"""Seeing which experts the routers choose, and choosing for them.

A router's choice is its `topk` over the experts. Only that call is replaced, so each family keeps
its own way to weigh the experts, and the router keeps its gradient.

Shapes are of T tokens, L layers (dense ones too), K choices and E experts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from agentrl.model.families.family import Family, Parts


class Routing:
    """Of one pass. Where `given_TLK` holds no K different experts, the router's choice stands."""

    def __init__(self, experts: int, given_TLK: Tensor | None) -> None:
        self._own: dict[int, tuple[slice, Tensor]] = {}
        self._given: tuple[Tensor, Tensor] | None = None
        if given_TLK is not None:
            is_usable_TLK = (given_TLK >= 0) & (given_TLK <= experts - 1)
            for shift in range(1, given_TLK.shape[2] // 2 + 1):
                is_usable_TLK &= given_TLK != given_TLK.roll(shift, 2)
            self._given = given_TLK, is_usable_TLK.all(2, keepdim=True)

    def choose(self, layer: int, tokens: slice, own_TK: Tensor) -> Tensor:
        self._own[layer] = tokens, own_TK  # a layer that is computed again counts once
        if self._given is None:
            return own_TK
        given_TK, is_usable_T1 = (each[tokens, layer] for each in self._given)
        return torch.where(is_usable_T1, given_TK, own_TK)

    def write_own(self, into_TLK: Tensor, rows_T: Tensor) -> None:
        """What the routers chose, or would have."""
        if self._own:
            own_TLK = torch.stack([own for _, own in self._own.values()], dim=1)
            layers_L = rows_T.new_tensor(list(self._own))
            into_TLK[rows_T[:, None], layers_L] = own_TLK.to(into_TLK.dtype)

    def compared(self) -> Tensor | None:
        """Of the choices of a token in a layer: how many were given, and how many of those differ
        from the router's in any expert."""
        if self._given is None or not self._own:
            return None
        layers, (parts, owns) = list(self._own), zip(*self._own.values(), strict=True)
        given_TLK, is_usable_TL1 = (each[parts[0], layers] for each in self._given)
        own_TLK = torch.stack(owns, dim=1).type_as(given_TLK)
        is_lost_TLK = (own_TLK[..., None] != given_TLK[:, :, None]).all(3)
        return torch.stack([is_usable_TL1.sum(), (is_lost_TLK & is_usable_TL1).any(2).sum()])


class Routers:
    """All of a model's. They run as they are, except within `watched`."""

    def __init__(self, family: Family, parts: Parts) -> None:
        self._experts, self._routing = family.experts, list[Routing]()
        self.count = sum(experts is not None for experts in parts.experts)
        """Of the layers with experts."""
        self.shape = len(parts.layers), family.experts_per_token
        for number, (layer, experts) in enumerate(zip(parts.layers, parts.experts, strict=True)):
            named = (m for name, m in layer.named_modules() if name.endswith((".router", ".gate")))
            if experts is not None and (router := next(named, None)) is not None:
                router.forward = partial(self._forward, number, router.forward)

    @contextmanager
    def watched(self, given_TLK: Tensor | None = None) -> Iterator[Routing]:
        """Around a forward pass and its backward pass, which may compute each layer again."""
        self._routing.append(Routing(self._experts, given_TLK))
        try:
            yield self._routing[-1]
        finally:
            self._routing.pop()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, layer: int, forward: Callable[..., Any], x: Tensor, *more: Any) -> Any:
        if not self._routing:
            return forward(x, *more)
        scores = x.shape[:-1].numel(), self._experts
        with _Choosing(scores, self.shape[1], partial(self._routing[-1].choose, layer)):
            return forward(x, *more)


class _Choosing(TorchFunctionMode):
    def __init__(
        self, scores: tuple[int, int], choices: int, choose: Callable[[slice, Tensor], Tensor]
    ) -> None:
        self._shapes, self._choose = (scores, choices), choose

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, own = args[0], result.indices
        if (scores.shape[-2:], own.shape[-1]) != self._shapes:  # it ranks groups of experts
            return result
        if isinstance(own, DTensor):  # tensor parallelism cuts the tokens evenly among its ranks
            part, mesh = own.to_local(), own.device_mesh
            start = mesh.get_local_rank() * part.shape[-2] % own.shape[-2]
            chosen: Tensor = DTensor.from_local(self._for(start, part), mesh, own.placements)
        else:
            chosen = self._for(0, own)
        return type(result)((scores.gather(-1, chosen), chosen))

    def _for(self, start: int, own: Tensor) -> Tensor:
        own_TK = own.flatten(0, -2)
        return self._choose(slice(start, start + len(own_TK)), own_TK).view_as(own)
