"""How fast a device multiplies. It is measured, so that MFU needs no table of devices."""

import time
from collections.abc import Callable
from functools import cache

import torch

from agentrl.model.devices.backend import wait_for
from agentrl.model.kernels.cpu import linear


@cache
def matmul_rate(
    device: torch.device,
    dtype: torch.dtype,
    repeats: int | None = None,
    ways: tuple[Callable[..., object], ...] = (torch.mm, linear),
) -> float:
    """Operations a second, in the best of some large square products in each of the `ways`."""
    on_cpu = 1024 if dtype == torch.float32 else 256  # without instructions for it, bf16 crawls
    size, times = on_cpu if device.type == "cpu" else 8192, []
    # Zeros would run faster than real numbers, and drawing would move the user's random state.
    numbers = torch.arange(size, device=device).float()
    left = right = torch.outer(numbers, numbers).sin().to(dtype)
    # Other programs must not lower the rate, which would raise the MFU. A thread's own clock stops
    # while they have its core. A device has no such clock, so it gets more tries.
    clock, tries = (time.thread_time, 3) if device.type == "cpu" else (time.perf_counter, 25)
    for multiply in ways * (repeats or tries):
        wait_for(device)
        started = clock()
        multiply(left, right)
        wait_for(device)
        times.append(clock() - started)
    return 2 * size**3 / min(times)
