"""Receives weights inside vLLM's workers: `--worker-extension-cls agentrl_sync.WeightSync`.

It needs only torch and safetensors. Arguments are strings, since `/collective_rpc` passes no other.
"""

import importlib
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.distributed
from safetensors import safe_open
from torch import Tensor

_C10D: Any = torch.distributed  # its classes depend on how torch was built

if "AGENTRL_SERVER_KEY" in os.environ:  # a worker imports this file before it meets the others
    importlib.import_module("agentrl_guard").keep_the_store_on_loopback()


class Manifest(TypedDict):
    config: dict[str, Any]
    """Fields of the model's text config that the engine's must equal."""
    dtypes: list[str]
    """Of each bucket."""
    buckets: list[dict[str, list[int]]]
    """The name and shape of every tensor, in the order of a broadcast."""


class Channel:
    """A process group of the trainer's rank 0 and one server's workers, apart from their own."""

    def __init__(self, store: Any, name: str, rank: int, size: int, kind: str, seconds: float):
        store, self._patience = _C10D.PrefixStore(name, store), timedelta(seconds=seconds)
        if kind == "cpu":
            self._group = _C10D.ProcessGroupGloo(store, rank, size, self._patience)
            return
        if kind == "npu":
            backend = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL
            options = backend.Options()
            options.group_id = name  # HCCL refuses a second communicator of one name
        else:
            backend, options = _C10D.ProcessGroupNCCL, _C10D.ProcessGroupNCCL.Options()
        options._timeout = 2 * self._patience  # its watchdog ends the process, so we give up first
        self._group = backend(store, rank, size, options)

    def broadcast(self, flat: Tensor) -> None:
        """From rank 0. Raises RuntimeError if a member is gone, and is of no use afterwards."""
        try:
            self._group.broadcast([flat]).wait(self._patience)
        except RuntimeError:
            with suppress(AttributeError, RuntimeError):  # not every back end can
                self._group.abort()
            raise


def differences(found: dict[str, list[int]], wanted: dict[str, list[int]]) -> str:
    problems = [f"{name} is missing" for name in wanted if name not in found]
    problems += [f"{name} is not in the manifest" for name in found if name not in wanted]
    problems += [
        f"{name} has shape {shape}, not {wanted[name]}"
        for name, shape in found.items()
        if wanted.get(name, shape) != shape
    ]
    more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
    return "; ".join(problems[:4]) + more


class WeightSync:
    """vLLM mixes this into its worker. Errors are returned, since raising can kill the server."""

    rank: int
    device: torch.device
    model_runner: Any
    model_config: Any
    _agentrl_was_changed = False

    def agentrl_check(self, manifest: str, folder: str) -> dict[str, Any]:
        """Changes nothing. `folder` is empty before a broadcast."""

        def check() -> int:
            wanted: Manifest = json.loads(manifest)
            if not wanted["buckets"]:  # nothing is to come, so it asks whether anything has
                return int(self._agentrl_was_changed)
            for field, value in wanted["config"].items():
                if (own := getattr(self.model_config.hf_text_config, field, None)) != value:
                    raise ValueError(f"its model's {field} is {own}, and the trainer's {value}")
            shapes = {name: shape for bucket in wanted["buckets"] for name, shape in bucket.items()}
            if folder:
                found = {name: file.get_slice(name).get_shape() for name, file in _stored(folder)}
                if problems := differences(found, shapes):
                    raise ValueError(f"in {folder}, {problems}")
            return len(shapes)

        return _receipt(check)

    def agentrl_load(self, folder: str) -> dict[str, Any]:
        self._agentrl_was_changed = True
        tensors = ((name, file.get_tensor(name)) for name, file in _stored(folder))
        return _receipt(lambda: _reload(self.model_runner, tensors))

    def agentrl_join(self, host: str, port: str, name: str, size: str, seconds: str) -> Any:
        def join() -> int:
            store = _C10D.TCPStore(host, int(port), timeout=timedelta(seconds=float(seconds)))
            self._agentrl_channel = Channel(
                store, name, 1 + self.rank, int(size), self.device.type, float(seconds)
            )
            return 0

        return _receipt(join)

    def agentrl_receive(self, manifest: str) -> dict[str, Any]:
        def received(wanted: Manifest) -> Iterator[tuple[str, Tensor]]:
            for bucket, dtype in zip(wanted["buckets"], wanted["dtypes"], strict=True):
                sizes = list(map(math.prod, bucket.values()))
                flat = torch.empty(sum(sizes), dtype=getattr(torch, dtype), device=self.device)
                self._agentrl_channel.broadcast(flat)
                for (name, shape), part in zip(bucket.items(), flat.split(sizes), strict=True):
                    yield name, part.view(shape)

        self._agentrl_was_changed = True
        tensors = received(json.loads(manifest))
        receipt = _receipt(lambda: _reload(self.model_runner, tensors))
        _receipt(lambda: sum(1 for _ in tensors))  # after a failure, the sender still waits
        return receipt


def _stored(folder: str) -> Iterator[tuple[str, Any]]:
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            yield from ((name, file) for name in file.keys())  # noqa: SIM118 (not a dict)


def _reload(runner: Any, tensors: Iterator[tuple[str, Tensor]]) -> int:
    taken = []

    def counted() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            taken.append(name)
            yield name, tensor

    # The runner's, not the worker's: vLLM-Ascend's worker has no such method.
    with torch.no_grad():
        runner.reload_weights(weights_iterator=counted())
    return len(taken)


def _receipt(action: Callable[[], int]) -> dict[str, Any]:
    try:
        return {"tensors": action()}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
