"""The start-up check of what keeps and changes the weights: AdamW, and copies to pinned memory."""

import torch

from agentrl.model.devices.backend import wait_for
from agentrl.model.devices.pinned import host_blocks
from agentrl.model.kernels.adamw import EPSILON, AdamwStep, adamw


def adamw_error(device: torch.device) -> float:
    """Of the fused step, relative to the change that the formula makes."""
    generator, step = torch.Generator().manual_seed(0), AdamwStep(2, 0.1, (0.8, 0.9), 0.3)
    given = [torch.rand(4, *shape, generator=generator) for shape in [(33, 70), (70,), (5, 3)]]
    found = [each.to(device, copy=True) for each in given]
    adamw([each.unbind() for each in found], step, fused=True)
    errors = []
    for before, after in zip(given, found, strict=True):
        weight, gradient, first, second = before.double()
        first = first.lerp(gradient, 1 - step.betas[0])
        second = second.lerp(gradient**2, 1 - step.betas[1])
        bias = [1 - beta ** (step.earlier_steps + 1) for beta in step.betas]
        change = first / bias[0] / ((second / bias[1]).sqrt() + EPSILON)
        weight = weight - step.lr * (change + (weight.ndim > 1) * step.weight_decay * weight)
        expected = torch.stack([weight, gradient, first, second])
        errors.append((after.cpu() - expected).norm() / (before - expected).norm())
    return float(torch.stack(errors).max())


def pinned_error(device: torch.device) -> float:
    """The share of bytes that change on their way to the host and back, with no wait between."""
    sent = torch.randint(
        256, [2**20], generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )
    ((_, on_host),) = host_blocks([len(sent)], pinned=device.type != "cpu")
    on_host.copy_(sent.to(device), non_blocking=True)
    returned = on_host.to(device, non_blocking=True)
    wait_for(device)
    return float(((on_host != sent) | (returned.cpu() != sent)).float().mean())
