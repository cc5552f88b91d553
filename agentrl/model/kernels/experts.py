"""Running tokens through the experts that were chosen for them.

Shapes are of T tokens, K choices for each, R rows (one for each choice) and E experts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentrl.model.kernels.cpu import linear

Restore = Callable[[Tensor, Tensor | None], Tensor]
"""From sorted rows back to tokens: each token's weighted sum, or its one row if K is 1."""
Multiply = Callable[[Tensor, Tensor], Tensor]
"""From sorted rows and a stack of weights (E, outputs, inputs), each row through its expert's."""


def permute(x_TD: Tensor, chosen_TK: Tensor) -> tuple[Tensor, Restore]:
    tokens, choices = chosen_TK.shape
    order_R = chosen_TK.flatten().argsort(stable=True)
    rows_R = torch.arange(len(order_R), device=order_R.device)
    places_R = torch.empty_like(order_R).scatter_(0, order_R, rows_R)

    def restore(y_RD: Tensor, weights_TK: Tensor | None) -> Tensor:
        y_RD = _gather(y_RD, places_R, order_R[:, None])
        if weights_TK is None:
            return y_RD
        return (y_RD.view(tokens, choices, -1) * weights_TK[..., None]).sum(1)

    return _gather(x_TD, order_R // choices, places_R.view(tokens, choices)), restore


class _Gather(torch.autograd.Function):
    """Its backward pass gathers too. That of `index_select` adds atomically, in any order."""

    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, sources_R: Tensor, copies_TK: Tensor) -> Tensor:
        ctx.save_for_backward(copies_TK)
        return x_TD.index_select(0, sources_R)

    @staticmethod
    def backward(ctx: Any, gradient_RD: Tensor) -> tuple[Tensor, None, None]:
        (copies_TK,) = ctx.saved_tensors
        by_copy = gradient_RD.index_select(0, copies_TK.flatten())
        if copies_TK.shape[1] == 1:
            return by_copy, None, None
        return by_copy.unflatten(0, copies_TK.shape).sum(1), None, None


_gather: Callable[[Tensor, Tensor, Tensor], Tensor] = _Gather.apply


def one_by_one(counts_E: Tensor) -> Multiply:
    counts = counts_E.tolist()  # the host waits for the device here

    def multiply(x_RD: Tensor, stack_EFD: Tensor) -> Tensor:
        pairs = list(zip(x_RD.split(counts), stack_EFD.unbind(), strict=True))
        # With no rows at all, the stack still needs a gradient: other ranks wait for it.
        used = [(x, weight) for x, weight in pairs if len(x)] or pairs[:1]
        return torch.cat([linear(x, weight) for x, weight in used])

    return multiply


def grouped_mm(counts_E: Tensor) -> Multiply:
    """CUDA's, in bf16."""
    ends_E = counts_E.cumsum(0, dtype=torch.int32)
    return lambda x_RD, stack_EFD: torch._grouped_mm(x_RD, stack_EFD.type_as(x_RD).mT, offs=ends_E)


class ExpertKernels(NamedTuple):
    permute: Callable[[Tensor, Tensor], tuple[Tensor, Restore]] = permute
    """From tokens and their choices, the rows sorted by expert, and the way back."""
    matmul: Callable[[Tensor], Multiply] = one_by_one
    """It takes each expert's count of rows."""

    def run(
        self,
        x_TD: Tensor,
        chosen_TK: Tensor,
        weights_TK: Tensor,
        experts: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`experts` gets the sorted rows, in the precision of the matmuls."""
        kind, dtype = x_TD.device.type, x_TD.dtype
        if torch.is_autocast_enabled(kind):  # which knows no grouped matmul
            x_TD = x_TD.to(torch.get_autocast_dtype(kind))
        x_RD, restore = self.permute(x_TD, chosen_TK)
        return restore(experts(x_RD), weights_TK).to(dtype)


def rows_for_each(experts: int, chosen_TK: Tensor) -> Tensor:
    """`bincount` would wait for the device, to learn its own length."""
    chosen_R = chosen_TK.flatten()
    return chosen_R.new_zeros(experts).scatter_add_(0, chosen_R, torch.ones_like(chosen_R))
