"""The transaction that gives replicas new weights: pause, check, send, probe."""

import asyncio
import json
import logging
import shutil
import uuid
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

import numpy as np

from agentrl.config.engine import EngineConfig
from agentrl.engines.protocol import gap_error
from agentrl.engines.vllm.client import UnavailableError
from agentrl.engines.vllm.replica import Replica
from agentrl.engines.vllm.standalone.agentrl_routes import Address, Place, Route, plan_route
from agentrl.engines.vllm.standalone.agentrl_sync import Manifest
from agentrl.errors import RunError

# A move of the trainer's probe by this share of the gap's limit must show in the engine's.
_VISIBLE_MOVE = 0.01
_log = logging.getLogger(__name__)


class Weights(Protocol):
    """The trainer, as an engine with a copy of its own sees it."""

    async def manifest(self) -> Manifest: ...

    async def logprobs_of(self, ids: Sequence[int]) -> list[float]: ...

    async def write(self, folder: Path) -> None: ...

    async def yield_device(self, but_policy: bool = False) -> None: ...

    async def places(self) -> list[Place]:
        """Of each rank."""

    async def listen(self, route: Route, engine_host: str) -> list[Address]:
        """Where the route's workers can meet each rank."""

    async def connect(self, server: int) -> None:
        """While its workers join."""

    async def admit(self, server: int) -> None:
        """Once they have."""

    async def send(self, servers: Sequence[int]) -> None: ...


class WeightSender:
    def __init__(
        self, weights: Weights, config: EngineConfig, folder: Path, probe: list[int], limit: float
    ) -> None:
        self._weights, self._config, self._probe, self._limit = weights, config, probe, limit
        self._root = folder
        self._folder: Path | None = None
        self._manifest, self._tensors = "", 0
        self._expected: list[float] = []
        self._numbers: dict[Replica, int] = {}
        self._shares_devices = False
        self._streaming = asyncio.Lock()  # two replicas may come back at once
        self.gap: float | None = None
        """The widest of the replicas' mean gaps on the latest version's probe."""

    async def stage(self, yield_device: bool) -> None:
        """What the trainer can do alone. The engines may sample meanwhile."""
        if not self._manifest:
            manifest = await self._weights.manifest()
            self._manifest, self._tensors = json.dumps(manifest), sum(map(len, manifest["buckets"]))
        if self._config.syncs_by_files:
            self.discard()
            # A new name each time, so that no network file system can serve an old file.
            self._folder = self._root / uuid.uuid4().hex[:12]
            self._folder.mkdir(parents=True)
            await self._weights.write(self._folder)
        self._expected, self.gap = await self._weights.logprobs_of(self._probe), None
        self._shares_devices = yield_device
        if yield_device:
            await self._weights.yield_device(but_policy=self._folder is None)

    def discard(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    async def deliver(self, replicas: Sequence[Replica], version: int) -> None:
        """A replica that dies on the way is left out. Any other failure raises."""
        for replica in replicas:  # the first delivery names them all
            self._numbers.setdefault(replica, len(self._numbers))
        # One that comes up halfway through has missed a step, and gets a delivery of its own.
        clients = {replica: replica.client for replica in replicas if replica.is_up}

        def present() -> list[Replica]:
            return [r for r, client in clients.items() if r.is_up and r.client is client]

        await for_each(present(), self._prepare)
        if self._folder is not None:
            await for_each(present(), lambda replica: self._load(replica, "load", self._folder))
        else:
            async with self._streaming:
                await self._stream(present)
        await for_each(present(), lambda replica: self._verify(replica, version))

    async def _stream(self, present: Callable[[], list[Replica]]) -> None:
        for replica in present():
            await for_each([replica] if replica in present() else [], self._connect)
        receiving = present()
        try:
            await asyncio.gather(
                for_each(receiving, lambda replica: self._load(replica, "receive", self._manifest)),
                self._weights.send([self._numbers[replica] for replica in receiving]),
            )
        except BaseException:
            for replica in receiving:  # its route may be left in the middle of a bucket
                replica.channel = None
            raise
        if self._shares_devices:
            await self._weights.yield_device()

    async def _prepare(self, replica: Replica) -> None:
        await replica.client.call_workers("agentrl_check", self._manifest, self._folder or "")
        if replica.asleep:
            await replica.client.control("/wake_up", tags="weights")
        else:
            await replica.pause()

    async def _connect(self, replica: Replica) -> None:
        if replica.channel is not None:
            return
        client, number, config = replica.client, self._numbers[replica], self._config
        workers = await client.call_workers("agentrl_locate")
        ranks = await self._weights.places()
        route = plan_route(ranks, workers, number, len(self._numbers), config.sync)
        if route["through_host"]:
            _log.warning(
                "Weights reach vLLM at %s slowly, over gloo: its devices, with %s, cannot "
                "receive a broadcast from the trainer's, with %s.",
                client.url,
                workers[0]["collectives"],
                ranks[0]["collectives"],
            )
        addresses = await self._weights.listen(route, urlsplit(client.url).hostname or "")
        where = json.dumps(route), json.dumps(addresses)
        try:
            await asyncio.gather(
                client.call_workers("agentrl_join", *where, config.timeout),
                self._weights.connect(number),
            )
        except RunError as error:
            raise RunError(
                f"{error}\nA server that cannot reach the trainer needs engine.sync=files."
            ) from error
        await self._weights.admit(number)
        if replica.client is client:
            replica.channel = route["secret"]

    async def _load(self, replica: Replica, how: str, source: object) -> None:
        for count in await replica.client.call_workers(f"agentrl_{how}", source):
            if count != self._tensors:
                raise RunError(
                    f"vLLM at {replica.client.url} took {count} of {self._tensors} tensors."
                )

    async def _verify(self, replica: Replica, version: int) -> None:
        client, salt = replica.client, uuid.uuid4().hex  # so that nothing cached is used again
        if replica.asleep:
            await client.control("/wake_up", tags="kv_cache")
            replica.asleep = False
        await client.control("/resume")
        found = await client.logprobs_of(self._probe, salt)
        gap, where = _distance(found, self._expected), f"vLLM at {client.url}, version {version}"
        if replica.last_probe is not None:
            found_before, expected_before = replica.last_probe
            moved = _distance(self._expected, expected_before) > _VISIBLE_MOVE * self._limit
            if moved and found == found_before:
                raise RunError(
                    f"{where}: it accepted the weights, but its log-probs are unchanged."
                )
        if not gap <= self._limit:
            raise gap_error(f"The probe of {where}", gap, self._limit)
        self.gap = max(self.gap or 0, gap)
        if replica.is_up and replica.client is client:
            replica.last_probe, replica.serving = (found, self._expected), (version, salt)


async def for_each(
    replicas: Sequence[Replica], action: Callable[[Replica], Awaitable[None]]
) -> None:
    async def unless_it_dies(replica: Replica) -> None:
        try:
            await action(replica)
        except UnavailableError as error:
            await replica.check()
            if replica.is_up:
                raise RunError(
                    f"vLLM at {replica.client.url} failed in a weight sync. {error}\n"
                    "A server in engine.urls needs the command that --dry-run prints."
                ) from error

    running = [unless_it_dies(replica) for replica in replicas if replica.is_up]
    for result in await asyncio.gather(*running, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


def _distance(first: list[float], second: list[float]) -> float:
    return float(np.abs(np.subtract(first, second)).mean())
