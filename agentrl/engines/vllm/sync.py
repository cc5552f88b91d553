"""The transaction that gives replicas new weights: pause, check, send, probe."""

import asyncio
import json
import shutil
import uuid
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from agentrl.config.engine import EngineConfig
from agentrl.engines.protocol import Weights, gap_error
from agentrl.engines.vllm.client import UnavailableError
from agentrl.engines.vllm.replica import Replica
from agentrl.errors import RunError

# A move of the trainer's probe by this share of the gap's limit must show in the engine's.
_VISIBLE_MOVE = 0.01


class WeightSender:
    def __init__(
        self, weights: Weights, config: EngineConfig, folder: Path, probe: list[int], limit: float
    ) -> None:
        self._weights, self._config, self._probe, self._limit = weights, config, probe, limit
        self._root = folder
        self._folder: Path | None = None
        self._manifest, self._tensors = "", 0
        self._expected: list[float] = []
        self.gap: float | None = None
        """The widest of the replicas' mean gaps on the latest version's probe."""

    async def stage(self, yield_device: bool) -> None:
        """The trainer's part, all but a broadcast. The engines may sample meanwhile."""
        if not self._manifest:
            manifest = await self._weights.manifest()
            self._manifest, self._tensors = json.dumps(manifest), sum(map(len, manifest["buckets"]))
        if self._config.sync == "files":
            self.discard()
            # A new name each time, so that no network file system can serve an old file.
            self._folder = self._root / uuid.uuid4().hex[:12]
            self._folder.mkdir(parents=True)
            await self._weights.write(self._folder)
        self._expected, self.gap = await self._weights.logprobs_of(self._probe), None
        if yield_device:
            await self._weights.yield_device()

    def discard(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    async def deliver(self, replicas: Sequence[Replica], version: int) -> None:
        """A replica that dies on the way is left out. Any other failure raises."""
        # One that comes up halfway through has missed a step, and gets a delivery of its own.
        clients = {replica: replica.client for replica in replicas if replica.is_up}

        def present() -> list[Replica]:
            return [r for r, client in clients.items() if r.is_up and r.client is client]

        await for_each(present(), self._prepare)
        if self._folder is not None:
            await for_each(present(), lambda replica: self._load(replica, "load", self._folder))
        else:
            for replica in clients:
                await for_each([replica] if replica in present() else [], self._connect)
            await asyncio.gather(
                for_each(present(), lambda replica: self._load(replica, "receive", self._manifest)),
                self._weights.broadcast([replica.channel or "" for replica in present()]),
            )
        await for_each(present(), lambda replica: self._verify(replica, version))

    async def _prepare(self, replica: Replica) -> None:
        await replica.client.call_workers("agentrl_check", self._manifest, self._folder or "")
        if replica.asleep:
            await replica.client.control("/wake_up", tags="weights")
        else:
            await replica.pause()

    async def _connect(self, replica: Replica) -> None:
        if replica.channel is None:
            client, name, seconds = replica.client, uuid.uuid4().hex, self._config.timeout
            size = 1 + len(await client.call_workers("agentrl_check", self._manifest, ""))
            host, port = await self._weights.listen(urlsplit(client.url).hostname or "")
            await asyncio.gather(
                client.call_workers("agentrl_join", host, port, name, size, seconds),
                self._weights.connect(name, size),
            )
            replica.channel = name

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
