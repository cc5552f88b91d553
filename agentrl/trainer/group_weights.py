"""The trainer's ranks, as an engine sees them in a weight sync."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from agentrl.config.engine import EngineConfig
from agentrl.engines.vllm.standalone.agentrl_sync import Manifest
from agentrl.model.compute import ComputeThread
from agentrl.trainer.rank import Rank, TrainerGroup

# For one bucket. The receivers wait longer, since a dead one among them holds up the rest.
_SENDER_SECONDS = 120


@dataclass(frozen=True)
class GroupWeights:
    trainers: TrainerGroup
    compute: ComputeThread
    config: EngineConfig
    dtype: torch.dtype

    async def manifest(self) -> Manifest:
        return await self.compute.run(lambda: self.trainers.run(Rank.manifest, self._bucket))

    async def logprobs_of(self, ids: Sequence[int]) -> list[float]:
        return await self.compute.run(lambda: self.trainers.run(Rank.logprobs_of, ids))

    async def write(self, folder: Path) -> None:
        arguments = folder, self.dtype, self._bucket
        await self.compute.run(lambda: self.trainers.run(Rank.write_weights, *arguments))

    async def yield_device(self) -> None:
        await self.compute.run(lambda: self.trainers.run(Rank.park))

    async def listen(self, engine_host: str) -> tuple[str, int]:
        return await self.compute.run(lambda: self.trainers.run(Rank.listen, engine_host))

    async def connect(self, channel: str, size: int) -> None:
        seconds = min(self.config.timeout, _SENDER_SECONDS)
        await self.compute.run(lambda: self.trainers.run(Rank.connect, channel, size, seconds))

    async def broadcast(self, channels: Sequence[str]) -> None:
        await self.compute.run(lambda: self.trainers.run(Rank.broadcast, channels, self._bucket))

    @property
    def _bucket(self) -> int:
        return int(self.config.bucket_mb * 2**20)
