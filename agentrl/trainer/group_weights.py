"""The trainer's ranks, as an engine sees them in a weight sync."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch

from agentrl.config.engine import EngineConfig
from agentrl.engines.vllm.standalone.agentrl_routes import Address, Place, Route, locate
from agentrl.engines.vllm.standalone.agentrl_sync import Manifest
from agentrl.model.devices.compute import ComputeThread
from agentrl.trainer.rank import Rank, TrainerGroup

P = ParamSpec("P")
T = TypeVar("T")

# For one bucket. The receivers wait longer, since a dead one among them holds up the rest.
_SENDER_SECONDS = 120


@dataclass(frozen=True)
class GroupWeights:
    trainers: TrainerGroup
    compute: ComputeThread
    config: EngineConfig
    dtype: torch.dtype

    async def manifest(self) -> Manifest:
        return await self._run(Rank.manifest, self._bucket)

    async def logprobs_of(self, ids: Sequence[int]) -> list[float]:
        return await self._run(Rank.logprobs_of, ids)

    async def write(self, folder: Path) -> None:
        await self._run(Rank.write_weights, folder, self.dtype, self._bucket)

    async def yield_device(self, but_policy: bool = False) -> None:
        await self._run(Rank.park, but_policy)

    async def places(self) -> list[Place]:
        return await self._of_each(lambda rank: locate(rank.model.device))

    async def listen(self, route: Route, engine_host: str) -> list[Address]:
        return await self._of_each(lambda rank: rank.outlet.listen(route, engine_host))

    async def connect(self, server: int) -> None:
        seconds = self._seconds
        await self._of_each(lambda rank: rank.outlet.connect(server, seconds))

    async def admit(self, server: int) -> None:
        seconds = self._seconds
        await self._of_each(lambda rank: rank.outlet.admit(server, seconds))

    async def send(self, servers: Sequence[int]) -> None:
        await self._run(Rank.send_weights, servers, self._bucket)

    async def _run(
        self, method: Callable[Concatenate[Rank, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self.compute.run(lambda: self.trainers.run(method, *args, **kwargs))

    async def _of_each(self, action: Callable[[Rank], T]) -> list[T]:
        return await self._run(_gathered, action)

    @property
    def _bucket(self) -> int:
        return int(self.config.bucket_mb * 2**20)

    @property
    def _seconds(self) -> float:
        return min(self.config.timeout, _SENDER_SECONDS)


def _gathered(rank: Rank, action: Callable[[Rank], T]) -> list[T]:
    return rank.model.mesh.from_all_ranks(action(rank))
