"""Receives weights inside vLLM's workers: `--worker-extension-cls agentrl_sync.WeightSync`.

It needs only torch and safetensors. Arguments are strings, since `/collective_rpc` passes no other.
"""

import importlib
import json
import math
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from safetensors import safe_open
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

if TYPE_CHECKING or __package__:
    from .agentrl_channel import Channel
    from .agentrl_pipe import Reader, connect
    from .agentrl_routes import Address, Route, locate
else:  # vLLM's Python has this folder on its path, and no AgentRL
    from agentrl_channel import Channel
    from agentrl_pipe import Reader, connect
    from agentrl_routes import Address, Route, locate

_REACH_SECONDS = 60  # the store listens already

if "AGENTRL_SERVER_KEY" in os.environ:  # a worker imports this file before it meets the others
    importlib.import_module("agentrl_guard").keep_the_store_on_its_address()


class Manifest(TypedDict):
    config: dict[str, Any]
    """Fields of the model's text config that the engine's must equal."""
    dtypes: list[str]
    """Of each bucket."""
    buckets: list[dict[str, list[int]]]
    """The name and shape of every tensor, in the order in which they are sent."""


class Inlet:
    """One worker's end of a route."""

    def __init__(
        self,
        route: Route,
        addresses: list[Address],
        worker: int,
        device: torch.device,
        seconds: float,
    ) -> None:
        self._device = device
        self._pipe: socket.socket | None = None
        self._channels: list[Channel] = []
        if (feeder := route["feeders"][worker]) is not None:
            self._pipe = connect(addresses[feeder]["pipe"], route["secret"], worker, seconds)
            return
        if route["through_host"]:
            self._device = torch.device("cpu")
        far = [number for number, feeder in enumerate(route["feeders"]) if feeder is None]
        member = 1 + far.index(worker), 1 + len(far), self._device
        for sender in route["senders"]:
            host, port = addresses[sender]["host"], addresses[sender]["port"]
            store = TCPStore(host, port, timeout=timedelta(seconds=min(seconds, _REACH_SECONDS)))
            store.set_timeout(timedelta(seconds=seconds))
            self._channels.append(Channel(store, f"{route['secret']}-{sender}", *member, seconds))

    def tensors(self, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
        buckets = list(zip(manifest["buckets"], manifest["dtypes"], strict=True))
        at_once = len(self._channels) or 1
        try:
            reader = None if self._pipe is None else Reader(self._pipe, self._device)
            for start in range(0, len(buckets), at_once):
                yield from self._round(buckets[start : start + at_once], reader)
        except BaseException:
            self.close()  # so that the ranks wait no longer
            raise

    def close(self) -> None:
        if self._pipe is not None:
            self._pipe.close()
        self._channels.clear()

    def _round(
        self, buckets: list[tuple[dict[str, list[int]], str]], reader: Reader | None
    ) -> Iterator[tuple[str, Tensor]]:
        tensors: list[tuple[str, Tensor]] = []
        for lane, (shapes, dtype) in enumerate(buckets):
            sizes = list(map(math.prod, shapes.values()))
            flat = torch.empty(sum(sizes), dtype=getattr(torch, dtype), device=self._device)
            if reader is None:
                self._channels[lane].start(flat)
            else:
                reader.read_into(flat)
            parts = zip(shapes.items(), flat.split(sizes), strict=True)
            tensors += [(name, part.view(shape)) for (name, shape), part in parts]
        for channel in self._channels[: len(buckets)]:
            channel.wait()
        yield from tensors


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
        """Changes nothing. `folder` is empty unless the weights come in files."""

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

    def agentrl_locate(self) -> dict[str, Any]:
        return _receipt(lambda: locate(self.device))

    def agentrl_join(self, route: str, addresses: str, seconds: str) -> dict[str, Any]:
        def join() -> None:
            where = json.loads(route), json.loads(addresses)
            self._agentrl_inlet = Inlet(*where, self.rank, self.device, float(seconds))

        return _receipt(join)

    def agentrl_receive(self, manifest: str) -> dict[str, Any]:
        self._agentrl_was_changed = True
        tensors = self._agentrl_inlet.tensors(json.loads(manifest))
        receipt = _receipt(lambda: _reload(self.model_runner, tensors))
        _receipt(lambda: sum(1 for _ in tensors))  # after a failure, the sender still waits
        if self.device.type != "cpu":  # the buckets' memory is the KV cache's, or the trainer's
            torch.get_device_module(self.device.type).empty_cache()
        return receipt


def _stored(folder: str) -> Iterator[tuple[str, Any]]:
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            yield from ((name, file) for name in file.keys())  # noqa: SIM118 (not a dict)


def _reload(runner: Any, tensors: Iterator[tuple[str, Tensor]]) -> int:
    taken, failures = [], []

    def counted() -> Iterator[tuple[str, Tensor]]:
        try:
            for name, tensor in tensors:
                taken.append(name)
                yield name, tensor
        except Exception as error:  # or vLLM would mix this load's half layer into the next load
            failures.append(error)

    # The runner's, not the worker's: vLLM-Ascend's worker has no such method.
    with torch.no_grad():
        runner.reload_weights(weights_iterator=counted())
    if failures:
        raise failures[0]
    return len(taken)


def _receipt(action: Callable[[], object]) -> dict[str, Any]:
    try:
        return {"result": action()}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
