"""The engine that samples from the trainer's own model, off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable

from agentrl.engines.batcher import Batcher, Generation
from agentrl.engines.protocol import Completion, Decode, EngineCounters, Request
from agentrl.engines.routing_batcher import RoutingBatcher
from agentrl.episode import VersionSpan
from agentrl.model.decoder import Decoder
from agentrl.model.devices.compute import ComputeThread

_QUIET_LOOP_PASSES = 16


class EmbeddedEngine:
    capacity: int | None = None

    def __init__(
        self,
        model: Decoder,
        decode: Decode,
        compute: ComputeThread,
        max_context: int,
        cache_tokens: int,
        refresh: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`refresh` brings `model` up to date, where it is a copy of a sharded one."""
        self._refresh = refresh
        self._batcher = (RoutingBatcher if model.routers.count else Batcher)(
            model, decode, cache_tokens
        )
        self._compute = compute
        self._max_context = min(max_context, cache_tokens)
        self._vocabulary = model.config.vocab_size
        self._version: int | None = None
        self._arrivals: list[Generation] = []
        self._results: dict[Generation, asyncio.Future[None]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        self._check(request)
        generation = Generation(request)
        self._results[generation] = result = asyncio.get_running_loop().create_future()
        self._arrivals.append(generation)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            await result
        except asyncio.CancelledError:
            generation.abandoned = True
            raise
        assert generation.finish_reason is not None
        spans = [VersionSpan(len(generation.logprobs), self._version or 0)]
        reason, routing = generation.finish_reason, generation.routing
        return Completion(generation.sampled, generation.logprobs, reason, spans, routing=routing)

    async def release(self) -> None:
        if self._driver is not None:
            await self._driver

    async def publish(self, version: int) -> None:
        await self.release()
        if self._refresh is not None and version != self._version:
            await self._refresh()
        self._batcher.clear()
        self._version = version

    def take_counters(self) -> EngineCounters:
        return self._batcher.take_counters()

    async def aclose(self) -> None:
        await self.release()

    def _check(self, request: Request) -> None:
        prompt = request.prompt_ids
        if not prompt or not 0 < request.max_tokens <= self._max_context - len(prompt):
            raise ValueError(
                f"{len(prompt)} prompt tokens and {request.max_tokens} to sample: both must be "
                f"positive, and together at most {self._max_context}"
            )
        if max(prompt) >= self._vocabulary:
            raise ValueError(f"token {max(prompt)} is outside the model's {self._vocabulary} ids")

    async def _drive(self) -> None:
        while self._results:
            await self._let_episodes_catch_up()
            self._batcher.waiting.extend(self._arrivals)
            self._arrivals.clear()
            try:
                over, error = await self._compute.run(self._step_until_news), None
            except Exception as caught:
                over, error = [g for g in self._results if g not in self._arrivals], caught
                self._batcher.clear()
            for generation in over:
                result = self._results.pop(generation)
                if result.cancelled():
                    continue
                if error is None:
                    result.set_result(None)
                else:
                    result.set_exception(error)

    async def _let_episodes_catch_up(self) -> None:
        """Wait in passes of the event loop, not in seconds, until no more requests come.

        A matmul's last bits depend on its batch. This way no clock decides who is in a batch,
        unless an environment really waits for something.
        """
        seen = -1
        while seen != len(self._arrivals):
            seen = len(self._arrivals)
            for _ in range(_QUIET_LOOP_PASSES):
                await asyncio.sleep(0)

    def _step_until_news(self) -> list[Generation]:
        while True:
            over = self._batcher.step()
            if over or self._arrivals:
                return over
