"""Which accelerator this process has, and how to claim it and wait for it."""

import importlib
import importlib.util

import torch

from agentrl.config.cluster import DeviceKind
from agentrl.errors import InputError, describe
from agentrl.model.devices import ascend_setup, malloc

BACKENDS: dict[DeviceKind, str] = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def find_device(wanted: DeviceKind | None) -> DeviceKind:
    """An NPU before a GPU before the CPU, unless one kind is wanted."""
    candidates: list[DeviceKind] = [wanted] if wanted else ["npu", "cuda", "cpu"]
    for kind in candidates:
        if device_count(kind):
            return kind
    hint = " Install with `make ascend`, and source CANN's set_env.sh." if wanted == "npu" else ""
    raise InputError(f"cluster.device: torch finds no {wanted} device here.{hint}")


def device_count(kind: DeviceKind) -> int:
    if kind == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            return 0
        try:
            importlib.import_module("torch_npu")  # it registers the device
        except Exception as error:
            raise InputError(
                f"torch-npu is installed, but does not load. {describe(error)}\n"
                "`agentrl doctor` says what to do."
            ) from error
    module = torch.get_device_module(kind)
    return int(module.device_count()) if module.is_available() else 0


def claim_device(kind: DeviceKind, index: int = 0) -> torch.device:
    """Make it this thread's current device."""
    if kind == "npu":
        ascend_setup.set_variables()
    if find_device(kind) == "cpu":
        malloc.keep_freed_memory()
        return torch.device("cpu")
    torch.get_device_module(kind).set_device(index)
    return torch.device(kind, index)


def release_cached_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).empty_cache()


def wait_for(device: torch.device) -> None:
    """Until then, the host must not read what the device is to write."""
    torch.get_device_module(device.type).synchronize(device)
