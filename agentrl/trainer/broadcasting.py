"""The sending end of a weight broadcast."""

import logging
import socket
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from agentrl.engines.vllm.standalone.agentrl_sync import Channel, Manifest
from agentrl.model.decoder import Decoder
from agentrl.model.weights import in_buckets
from agentrl.processes import address_towards

_SAME_IN_THE_ENGINE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
_log = logging.getLogger(__name__)


def serve_store(host: str) -> TCPStore:
    """On that address alone. Left to itself, torch's store listens on every interface."""
    listener = socket.create_server((host, 0), backlog=1024)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def manifest_of(model: Decoder, bucket_bytes: int) -> Manifest:
    config = model.config
    buckets = list(_buckets(model.manifest(model.build.compute_dtype).items(), bucket_bytes))
    return Manifest(
        config={
            name: getattr(config, name) for name in _SAME_IN_THE_ENGINE if hasattr(config, name)
        },
        dtypes=[str(next(iter(each.values())).dtype).removeprefix("torch.") for each in buckets],
        buckets=[{name: list(tensor.shape) for name, tensor in each.items()} for each in buckets],
    )


def _buckets(tensors: Iterable[tuple[str, Tensor]], size: int) -> Iterator[dict[str, Tensor]]:
    """Each of one dtype, since it travels as one tensor."""
    for _, alike in groupby(tensors, lambda item: item[1].dtype):
        yield from in_buckets(alike, size)


class Broadcaster:
    """A channel for each server, so that one can die or restart and the others not notice."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._store: TCPStore | None = None
        self._channels: dict[str, Channel] = {}

    def listen(self, engine_host: str) -> tuple[str, int]:
        host = address_towards(engine_host)
        if self._store is None or self._store.host != host:
            self._store = serve_store(host)
        return host, self._store.port

    def connect(self, name: str, size: int, seconds: float) -> None:
        self._channels[name] = Channel(self._store, name, 0, size, self._device.type, seconds)

    def send(self, model: Decoder, names: Sequence[str], bucket_bytes: int) -> None:
        """Ranks with no channel only help to gather each tensor."""
        open_names = list(names)
        for bucket in _buckets(model.whole_tensors(model.build.compute_dtype), bucket_bytes):
            if not open_names:
                continue
            flat = torch.cat([tensor.flatten() for tensor in bucket.values()])
            for name in list(open_names):
                try:
                    self._channels[name].broadcast(flat)
                except RuntimeError as error:  # the engine's side finds out what happened
                    _log.warning("A broadcast of weights failed: %s", error)
                    open_names.remove(name)
                    del self._channels[name]
