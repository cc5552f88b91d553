"""One rank's end of the routes by which weights reach engines."""

import logging
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby

import torch
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from agentrl.engines.vllm.standalone.agentrl_channel import Channel
from agentrl.engines.vllm.standalone.agentrl_pipe import DeviceBuffer, HostBuffer, Listener, Writer
from agentrl.engines.vllm.standalone.agentrl_routes import Address, Route, sender_of
from agentrl.engines.vllm.standalone.agentrl_sync import Manifest
from agentrl.model.decoder import Decoder
from agentrl.model.hf.weights import in_buckets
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


def manifest_of(config: object, tensors: dict[str, Tensor], bucket_bytes: int) -> Manifest:
    buckets = list(_buckets(tensors.items(), bucket_bytes))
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


@dataclass
class _Link:
    """This rank's part in a route. Each server has its own, so one can die unnoticed by others."""

    route: Route
    listener: Listener | None = None
    store: TCPStore | None = None
    pipes: list[tuple[int, socket.socket]] = field(default_factory=list)
    channel: Channel | None = None

    def close(self) -> None:
        """Its workers wait no longer."""
        for _, pipe in self.pipes:
            pipe.close()
        self.pipes, self.channel = [], None


class Outlet:
    """A route opens with `listen`, then `connect` while its workers join, and then `admit`."""

    def __init__(self, model: Decoder) -> None:
        self._model, self._rank = model, model.mesh.rank
        self._links: dict[int, _Link] = {}
        self._on_host: HostBuffer | None = None

    def listen(self, route: Route, engine_host: str) -> Address:
        if earlier := self._links.get(route["server"]):
            earlier.close()
        link = self._links[route["server"]] = _Link(route)
        address = Address(pipe="", host="", port=0)
        if self._rank in route["feeders"]:
            link.listener = Listener()
            address["pipe"] = link.listener.address
        if self._rank in route["senders"]:
            link.store = serve_store(address_towards(engine_host))
            address["host"], address["port"] = link.store.host, link.store.port
        return address

    def connect(self, server: int, seconds: float) -> None:
        route = (link := self._links[server]).route
        if link.store is not None:
            name, size = f"{route['secret']}-{self._rank}", 1 + route["feeders"].count(None)
            device = torch.device("cpu") if route["through_host"] else self._model.device
            with _given_up_on_failure(link):
                link.channel = Channel(link.store, name, 0, size, device, seconds)

    def admit(self, server: int, seconds: float) -> None:
        if (link := self._links[server]).listener is not None:
            link.pipes = link.listener.close_and_admit(link.route["secret"], seconds)

    def send(self, servers: Sequence[int], bucket_bytes: int) -> None:
        """All ranks gather each bucket, and each passes on what its routes ask of it."""
        links, model = [self._links[server] for server in servers], self._model
        # Every rank stops gathering at the same buckets, and then all senders work at once.
        lanes = max((len(link.route["senders"]) for link in links), default=0) or 1
        due: list[tuple[_Link, Tensor]] = []
        try:
            writers = self._writers(links, bucket_bytes)
            dtype = model.build.compute_dtype
            tensors = chain(model.whole_tensors(dtype), model.carried(dtype).items())
            for number, bucket in enumerate(_buckets(tensors, bucket_bytes)):
                turn = [link for link in links if self._sends(link, number)]
                if turn or writers:
                    bucket |= model.read_carried(bucket, model.device)
                    flat = torch.cat([tensor.flatten() for tensor in bucket.values()])
                    due += [(link, flat) for link in turn]
                    for writer in writers:
                        writer.write(flat)
                if (number + 1) % lanes == 0:
                    _broadcast(due)
            _broadcast(due)
            for writer in writers:
                writer.finish()
        except BaseException:
            for link in links:
                link.close()
            raise

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        if self._on_host is not None:
            self._on_host.close()
        self._links, self._on_host = {}, None

    def _sends(self, link: _Link, bucket: int) -> bool:
        return link.channel is not None and sender_of(link.route, bucket) == self._rank

    def _writers(self, links: list[_Link], bucket_bytes: int) -> list[Writer]:
        """The device's buffer lasts for one sync, since training needs the room."""
        whole = 4 * self._model.parameters.total
        slot_bytes = max(1, min(bucket_bytes // 2, whole))
        device: Writer | None = None
        host: Writer | None = None
        for link in links:
            for worker, pipe in link.pipes:
                if link.route["handles"][worker]:
                    device = device or Writer(DeviceBuffer(slot_bytes, self._model.device))
                    if (refusal := device.add(pipe)) is None:
                        continue
                    link.route["handles"][worker] = False
                    _log.warning(
                        "Weights go through the host's memory, since a handle to the device's "
                        "did not open in vLLM: %s",
                        refusal,
                    )
                self._on_host = self._on_host or HostBuffer(slot_bytes)
                host = host or Writer(self._on_host)
                host.add(pipe)
        return [writer for writer in (device, host) if writer is not None]


def _broadcast(due: list[tuple[_Link, Tensor]]) -> None:
    """It empties `due`."""
    for link, flat in due:
        with _given_up_on_failure(link):
            if link.channel is not None:
                link.channel.start(flat.cpu() if link.route["through_host"] else flat)
    for link, _ in due:
        with _given_up_on_failure(link):
            if link.channel is not None:
                link.channel.wait()
    due.clear()


@contextmanager
def _given_up_on_failure(link: _Link) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the engine's side finds out what happened
        _log.warning("A broadcast of weights failed: %s", error)
        link.channel = None
