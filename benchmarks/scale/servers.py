"""Estimated: vLLM's servers on a simulated clock, where each request slows the others."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.engines.protocol import Request
from agentrl.engines.vllm.launch import memory_share
from agentrl.model.building import Build, skeleton
from agentrl.model.families import family_of
from agentrl.model.parameters import Parameters
from agentrl.preflight.memory_estimate import engine_bytes
from agentrl.trainer.operations import Operations
from benchmarks.model_shapes import config_of
from benchmarks.scale.rates import DEVICE_BYTES, FEEDBACK, PROMPT, STRIDE, Rates, draw_replies
from benchmarks.scale.sampling import StandInEngine


class ServerCosts(NamedTuple):
    """In seconds, which add up: nothing in a pass overlaps."""

    per_pass: float
    """Reading all weights, and the layers' latency."""
    per_token: float
    """Its matmuls, and tensor parallelism's two sums in each layer."""
    per_key: float
    """Reading one earlier token from the cache."""
    cache_tokens: float

    @classmethod
    def of(cls, recipe: Recipe, rates: Rates) -> Self:
        family, devices = family_of(config_of(recipe.model.path)), recipe.engine.tensor_parallel
        module, layers = skeleton(family, Build(2)), family.config.num_hidden_layers
        weights, key = engine_bytes(
            recipe, family, Parameters.of(family, module), "npu", 1
        ).values()
        matmuls = Operations.of(family, module).with_weights(1, 1) / devices
        summed = 2 * layers * 2 * family.config.hidden_size * 2 * (1 - 1 / devices)
        room = memory_share(recipe.engine, place(recipe, "npu").colocated) * DEVICE_BYTES
        return cls(
            weights / rates.memory + layers * rates.layer,
            matmuls / rates.matmul + summed / rates.among(devices),
            key / rates.memory,
            (room - weights) / key,
        )

    def of_tokens(self, context: int, count: int) -> float:
        """What decoding them adds to the passes that they are in."""
        return count * (self.per_token + (context + count / 2) * self.per_key)


@dataclass
class _Episode:
    replies: list[int]
    """The tokens that each has to go."""
    uncached: int
    context: int = PROMPT
    over: asyncio.Future[None] = field(default_factory=asyncio.Future)


class _Server:
    """It takes turns in their order, while it has room for another request and its whole reply."""

    def __init__(self, costs: ServerCosts, max_requests: int) -> None:
        self._costs, self._max_requests = costs, max_requests
        self._waiting, self.running = deque[_Episode](), list[_Episode]()
        self._work: asyncio.Task[None] | None = None
        self._pause = 0.0

    @property
    def load(self) -> int:
        return len(self._waiting) + len(self.running)

    async def play(self, episode: _Episode) -> None:
        self._waiting.append(episode)
        if self._work is None or self._work.done():
            self._work = asyncio.create_task(self._run())
        await episode.over

    def pause(self, seconds: float) -> None:
        """For a sync, after which nothing cached is used again."""
        self._pause = seconds if self.load else 0
        for episode in (*self._waiting, *self.running):
            episode.uncached = episode.context if episode.context > PROMPT else episode.uncached

    async def _run(self) -> None:
        costs = self._costs
        while self._admit():
            seconds, self._pause = self._pause + STRIDE * costs.per_pass, 0
            for episode in self.running:
                seconds += episode.uncached * costs.per_token
                seconds += costs.of_tokens(episode.context, STRIDE)
                episode.uncached = 0
            await asyncio.sleep(seconds)
            self.running = [episode for episode in self.running if self._goes_on(episode)]

    def _admit(self) -> bool:
        self._waiting = deque(each for each in self._waiting if not each.over.cancelled())
        free = self._costs.cache_tokens - sum(e.context + e.replies[0] for e in self.running)
        while self._waiting and len(self.running) < self._max_requests:
            if (needed := self._waiting[0].context + self._waiting[0].replies[0]) > free:
                break
            self.running.append(self._waiting.popleft())
            free -= needed
        for episode in reversed(self._waiting):  # what is left of the cache keeps the latest turns
            if episode.context > PROMPT and (free := free - episode.context) < 0:
                episode.uncached = episode.context
        return bool(self.running)

    def _goes_on(self, episode: _Episode) -> bool:
        if episode.over.cancelled():
            return False
        episode.context += STRIDE
        episode.replies[0] -= STRIDE
        if episode.replies[0]:
            return True
        del episode.replies[0]
        if episode.replies:
            episode.context, episode.uncached = episode.context + FEEDBACK, FEEDBACK
            self._waiting.append(episode)
        else:
            episode.over.set_result(None)
        return False


class TimedEngine(StandInEngine):
    """Its clock is in seconds. One request stands for all of an episode's turns."""

    def __init__(self, recipe: Recipe, costs: ServerCosts, sync_seconds: float) -> None:
        super().__init__(recipe)
        self._limits, self._sync_seconds = recipe.rollout, sync_seconds
        servers = place(recipe, "npu").servers
        self._servers = [_Server(costs, recipe.engine.max_requests) for _ in servers]
        self._homes: dict[Any, _Server] = {}

    async def publish(self, version: int) -> None:
        for server in self._servers:
            server.pause(self._sync_seconds)
        await asyncio.sleep(self._sync_seconds)
        await super().publish(version)

    async def take_time(self, request: Request, rng: random.Random) -> None:
        if is_first := len(self.seeds[request.group]) == 1:
            self._homes[request.group] = min(self._servers, key=lambda server: server.load)
        episode = _Episode(draw_replies(rng, self._limits), uncached=is_first * PROMPT)
        await self._homes[request.group].play(episode)
