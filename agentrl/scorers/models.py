"""What a scorer is, and what it may ask of the trainer's models."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agentrl.episode import Group
from agentrl.model.compute import ComputeThread
from agentrl.trainer.rank import Rank, TrainerGroup
from agentrl.trainer.rows import Floats


@dataclass(frozen=True)
class Models:
    """Ranks get copies of the episodes, so they answer with numbers and never change one."""

    trainers: TrainerGroup
    compute: ComputeThread

    async def logprobs(self, model: str, groups: list[Group]) -> list[Floats]:
        """For each of `played_turns(groups)`. `model` is `policy`, or with a KL `reference`."""
        return await self.compute.run(lambda: self.trainers.run(Rank.logprobs, model, groups))

    async def values(self, groups: list[Group]) -> list[list[float]]:
        """For each of `played(groups)`: the critic's before each turn, and after the last."""
        return await self.compute.run(lambda: self.trainers.run(Rank.values, groups))


Scorer = Callable[[list[Group], Models], Awaitable[None]]
