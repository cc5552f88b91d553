"""The engine that samples on vLLM servers, and keeps them alive and up to date."""

import asyncio
import logging
import resource
import uuid
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from os.path import realpath

import aiohttp

from agentrl.config.engine import EngineConfig
from agentrl.engines.protocol import Completion, Decode, EngineCounters, Request
from agentrl.engines.vllm.client import Client, Stretch, UnavailableError
from agentrl.engines.vllm.replica import Replica
from agentrl.engines.vllm.routing import joined
from agentrl.engines.vllm.server import Server
from agentrl.engines.vllm.sync import WeightSender, for_each
from agentrl.episode import Choices, FinishReason, VersionSpan
from agentrl.errors import InputError, RunError
from agentrl.seeds import derive_seed

_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.25
_RESTARTS_IN_A_STEP = 3
_REMEMBERED_GROUPS = 2**16
_SOCKETS_PER_REQUEST = 3  # its own, and both ends of a call to the gateway
_OTHER_FILES = 256
_log = logging.getLogger(__name__)


class VllmEngine:
    """It starts as if released. Unless `sync` is set, the servers keep their own weights."""

    def __init__(
        self,
        config: EngineConfig,
        servers: Sequence[Server],
        decode: Decode,
        max_context: int,
        sleep_level: int = 0,
        seed_requests: bool = True,
        model: Sequence[str] = (),
    ) -> None:
        """With a `sleep_level` above 0, it takes turns on its devices with the trainer.

        A running server that gets no weights must serve one of the names in `model`.
        """
        self._config, self._decode, self._max_context = config, decode, max_context
        self._sleep_level, self._model = sleep_level, model
        self.sync: WeightSender | None = None
        self.capacity: int | None = config.max_requests * len(servers)
        _allow_open_files(_OTHER_FILES + _SOCKETS_PER_REQUEST * self.capacity)
        # Shorter than the server's five seconds, so that it never closes a connection in use.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector)
        self._replicas = [Replica(each, self._session, config, seed_requests) for each in servers]
        self._homes: OrderedDict[Hashable, Replica] = OrderedDict()
        self._counters = EngineCounters()
        self._version: int | None = None
        self._restarts = 0
        self._failure: Exception | None = None
        self._news = asyncio.Event()
        # From `release` to `publish` the trainer's weights are no version, so revivals wait.
        self._released, self._revivals = True, 0
        self._started = asyncio.gather(*(r.start(max_context) for r in self._replicas))
        self._keepers = [asyncio.create_task(self._keep(replica)) for replica in self._replicas]

    async def generate(self, request: Request) -> Completion:
        ids: list[int] = []
        logprobs: list[float] = []
        drawn: list[float] = []
        versions: list[int] = []
        routings: list[Choices | None] = []
        reason: FinishReason | None = None
        while reason is None:
            rest = replace(
                request,
                prompt_ids=[*request.prompt_ids, *ids],
                max_tokens=request.max_tokens - len(ids),
                seed=derive_seed(request.seed, len(ids)) if ids else request.seed,
            )
            stretch, version = await self._sample(rest)
            was_interrupted = bool(ids) or stretch.finish_reason == "abort"
            ids, logprobs = ids + stretch.ids, logprobs + stretch.logprobs
            drawn += stretch.drawn_logprobs
            routings += [stretch.routing] if stretch.ids else []
            versions += [version] * len(stretch.ids)
            stop = self._first_stop(ids, request) if was_interrupted else None
            if stop is not None or stretch.finish_reason == "stop":
                ids, logprobs, versions = ids[:stop], logprobs[:stop], versions[:stop]
                reason = "stop"
            elif stretch.finish_reason == "length" or len(ids) == request.max_tokens:
                reason = "length"
        spans = [VersionSpan(versions.count(each), each) for each in dict.fromkeys(versions)]
        routing = joined(routings, len(request.prompt_ids) + len(ids) - 1)
        return Completion(ids, logprobs, reason, spans, drawn[: len(ids)] or None, routing)

    async def release(self) -> None:
        await asyncio.shield(self._started)
        await self._until(lambda: not self._revivals)
        self._released = True
        if self._sleep_level:
            await for_each([r for r in self._replicas if not r.asleep], self._sleep)

    async def publish(self, version: int) -> None:
        await asyncio.shield(self._started)
        await self._until(lambda: not self._revivals)
        if version != self._version or any(replica.asleep for replica in self._replicas):
            await self.release()
            if self.sync is not None:
                await self.sync.stage(yield_device=self._sleep_level > 0)
            await self._deliver(self._replicas, version)
        self._version, self._released, self._restarts = version, False, 0
        self._announce()
        await self._until(lambda: any(replica.serving for replica in self._replicas))

    def take_counters(self) -> EngineCounters:
        counters, self._counters = self._counters, EngineCounters()
        return replace(counters, probe_gap=self.sync.gap if self.sync else None)

    async def aclose(self) -> None:
        self._started.cancel()
        for task in self._keepers:
            task.cancel()
        await asyncio.gather(self._started, *self._keepers, return_exceptions=True)
        await self._session.close()
        await asyncio.gather(*(asyncio.to_thread(r.server.stop) for r in self._replicas))
        if self.sync is not None:
            self.sync.discard()

    async def _sample(self, request: Request) -> tuple[Stretch, int]:
        failures = 0
        while True:
            await self._until(lambda: any(replica.serving for replica in self._replicas))
            replica, stretch, serving = self._home_of(request.group), None, None
            replica.load += 1
            try:
                await self._until(lambda r=replica: bool(r.serving) or not r.is_up)  # type: ignore[misc]
                async with replica.room:
                    if serving := replica.serving:
                        stretch = await replica.sample(request, salt=serving[1])
            except UnavailableError as error:
                failures += 1
                self._counters.retries += 1
                if failures == _ATTEMPTS:
                    raise RunError(f"vLLM at {replica.client.url}: {error}") from error
                await replica.check()
                await asyncio.sleep(_FIRST_PAUSE_SECONDS * 2 ** (failures - 1))
            finally:
                replica.load -= 1
            if serving and stretch is not None:
                self._counters.prompt_tokens += len(request.prompt_ids)
                self._counters.prefilled_tokens += len(request.prompt_ids) - stretch.cached_tokens
                self._counters.sampled_tokens += len(stretch.ids)
                return stretch, serving[0]

    def _home_of(self, group: Hashable) -> Replica:
        home = self._homes.pop(group, None)
        # A replica that is only paused keeps its groups.
        if home is None or not (home.is_up and (home.serving or home.last_probe)):
            serving = [replica for replica in self._replicas if replica.serving]
            home = min(serving, key=lambda replica: (replica.load, replica.groups))
            home.groups += 1
        if group is not None:
            self._homes[group] = home
        if len(self._homes) > _REMEMBERED_GROUPS:
            self._homes.popitem(last=False)
        return home

    def _first_stop(self, ids: list[int], request: Request) -> int | None:
        """The reply's length, if it is over. No server sees a stop string that spans a pause."""
        sampling = request.sampling

        def has_stop_string(length: int) -> bool:
            return any(stop in self._decode(ids[:length]) for stop in sampling.stop_strings)

        if has_stop_string(len(ids)):
            return bisect_left(range(len(ids)), True, key=has_stop_string)
        return len(ids) if ids and ids[-1] in sampling.stop_ids else None

    async def _sleep(self, replica: Replica) -> None:
        replica.serving = None
        await replica.client.control("/sleep", level=self._sleep_level)
        replica.asleep = True

    async def _deliver(self, replicas: Sequence[Replica], version: int) -> None:
        if self.sync is not None:
            await self.sync.deliver(replicas, version)
        else:
            for replica in replicas:
                if self._config.urls:
                    await self._require_the_model(replica.client)
                replica.serving = version, uuid.uuid4().hex

    async def _require_the_model(self, client: Client) -> None:
        if await client.was_changed():
            raise InputError(
                f"Training has replaced the weights of vLLM at {client.url}. "
                "Start it again with the model that is to be evaluated."
            )
        served = await client.model_names()
        if self._model and {*map(realpath, served)}.isdisjoint(map(realpath, self._model)):
            raise InputError(
                f"vLLM at {client.url} serves {', '.join(served)}, not {self._model[0]}. If that "
                f"is the same model, start it with --served-model-name {self._model[0]}"
            )

    async def _keep(self, replica: Replica) -> None:
        try:
            await asyncio.shield(self._started)
            while True:
                await replica.until_lost()
                self._announce()
                await self._revive(replica)
        except Exception as error:  # whatever it is, the requests must not wait for ever
            self._failure = error if isinstance(error, InputError) else RunError(str(error))
        finally:
            self._announce()

    async def _revive(self, replica: Replica) -> None:
        self._counters.restarts += 1
        self._restarts += 1
        death = await asyncio.to_thread(replica.server.death) or ""
        if self._restarts > _RESTARTS_IN_A_STEP * len(self._replicas):
            raise RunError(f"vLLM was lost {self._restarts} times in one step. {death}")
        plan = "Waiting for it" if self._config.urls else "Restarting it"
        _log.warning("vLLM at %s stopped answering. %s. %s", replica.client.url, plan, death)
        if not self._sleep_level:
            await replica.start(self._max_context)
        await self._until(lambda: not self._released)
        self._revivals += 1
        try:
            if self._sleep_level:  # only now is its memory free
                await replica.start(self._max_context)
            assert self._version is not None
            if not replica.serving:
                await self._deliver([replica], self._version)
        finally:
            self._revivals -= 1
            self._announce()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while self._failure is None and not condition():
            await self._news.wait()
        if self._failure is not None:
            raise self._failure

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()


def _allow_open_files(count: int) -> None:
    """The usual soft limit of 1,024 is less than the requests of four servers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # a negative one is no limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
