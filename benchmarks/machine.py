"""What the machine can do, and how long a job takes on it."""

import platform
import re
import resource
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import torch

from agentrl.model.devices import matmul_rate as rates
from agentrl.model.kernels.cpu import linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CPU = torch.device("cpu")


def describe_machine(device: torch.device = _CPU) -> str:
    if device.type != "cpu":
        name = torch.get_device_module(device.type).get_device_name(device)
        return f"{name}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{found[1] if found else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def seconds_of(work: Callable[[], object], device: torch.device = _CPU) -> float:
    wait = torch.get_device_module(device.type).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def matmul_rate(
    device: torch.device = _CPU,
    dtype: torch.dtype = torch.float32,
    ways: tuple[Callable[..., object], ...] = (torch.mm, linear),
) -> float:
    return rates.matmul_rate(device, dtype, 50, ways)


def peak_bytes(device: torch.device = _CPU) -> int:
    """On a CPU, the most that this process has had resident."""
    if device.type != "cpu":
        return int(torch.get_device_module(device.type).max_memory_allocated(device))
    status = Path("/proc/self/status")
    if status.exists():  # getrusage would count the peak of the parent process too
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def with_spread(values: Sequence[float], form: str = ".1f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
