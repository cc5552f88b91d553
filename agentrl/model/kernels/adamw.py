"""One step of AdamW on many tensors at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

EPSILON = 1e-8


class AdamwStep(NamedTuple):
    earlier_steps: int
    lr: float
    betas: tuple[float, float]
    weight_decay: float
    """Of matrices only."""


def adamw(tensors: Sequence[Sequence[Tensor]], step: AdamwStep, fused: bool) -> None:
    """Each entry is a weight, its gradient and its two moments."""
    for are_matrices in (True, False):
        if not (chosen := [each for each in tensors if (each[0].ndim > 1) == are_matrices]):
            continue
        weights, gradients, firsts, seconds = map(list, zip(*chosen, strict=True))
        home = weights[0].device if fused else "cpu"
        counts = torch.full([len(chosen)], float(step.earlier_steps), device=home).unbind()
        torch_adamw(
            weights,
            gradients,
            firsts,
            seconds,
            [],
            list(counts),
            foreach=False,
            fused=fused,
            amsgrad=False,
            beta1=step.betas[0],
            beta2=step.betas[1],
            lr=step.lr,
            weight_decay=step.weight_decay if are_matrices else 0.0,
            eps=EPSILON,
            maximize=False,
        )
