"""The models that a run's scorers can ask: in the trainer, or behind an endpoint."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.episode import Action, Group
from agentrl.errors import InputError, RunError, suggest
from agentrl.model.devices.compute import ComputeThread
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.groups import all_of
from agentrl.scorers.probe_rows import ProbeRows
from agentrl.scorers.probes import Probe, Scored
from agentrl.trainer.rank import Rank, TrainerGroup
from agentrl.trainer.rows import Floats, Targets

PROBE_ROOM = 4096
"""Tokens by which a probe may pass `rollout.max_context`."""
_REQUESTS_AT_ONCE = 64
_log = logging.getLogger(__name__)


@dataclass
class RunModels:
    """Ranks get copies of what they are asked, so they answer with numbers and change nothing."""

    trainers: TrainerGroup
    compute: ComputeThread
    chat: ChatFormat
    spell: Callable[[Action], str]
    sources: Mapping[str, str | Endpoint]
    """By the name that a scorer knows it by: the ranks' name for a model, or its endpoint."""
    max_context: int
    tokens: int = 0
    """That have gone through the models."""

    async def score(
        self, model: str, probes: Iterable[Probe], temperature: float = 1
    ) -> list[Scored]:
        if (source := self.sources.get(model)) is None:
            raise InputError(f"There is no model '{model}'. {suggest(model, self.sources)}")
        rows_of = ProbeRows(self.chat, self.spell, limit := self.max_context + PROBE_ROOM)
        rows, places = rows_of(list(probes))
        if rows_of.cut_hints:
            _log.warning("%d hints lost their ends, to fit %d tokens.", rows_of.cut_hints, limit)
        if (longest := max((len(row.ids) for row in rows), default=0)) == 0:
            return []
        if longest > limit:
            raise InputError(
                f"With its reply, a probe has {longest:,} tokens. That is more than "
                f"{PROBE_ROOM:,} past rollout.max_context."
            )
        if isinstance(source, Endpoint):
            found, tokens = await _served(source, rows), sum(len(row.ids) for row in rows)
        else:
            asked = source, rows, temperature
            found, tokens = await self.compute.run(lambda: self.trainers.run(Rank.score, *asked))
        self.tokens += tokens
        own = (found[row][:, targets].astype(np.float64) for row, targets in places)
        return [Scored(each[0], each[1] if len(each) > 1 else None) for each in own]

    def take_tokens(self) -> int:
        tokens, self.tokens = self.tokens, 0
        return tokens

    async def values(self, groups: list[Group]) -> list[list[float]]:
        """For each of `played(groups)`: the critic's before each turn, and after the last."""
        return await self.compute.run(lambda: self.trainers.run(Rank.values, groups))


Scorer = Callable[[list[Group], RunModels], Awaitable[None]]


async def _served(endpoint: Endpoint, rows: list[Targets]) -> list[Floats]:
    room = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def of_row(row: Targets) -> Floats:
        async with room:
            logprobs = await endpoint.logprobs(row.ids.array().tolist())
        return np.array([logprobs], np.float32)[:, row.targets - 1]

    try:
        return await all_of(asyncio.create_task(of_row(row)) for row in rows)
    except EndpointError as error:
        raise RunError(f"Scoring with {endpoint.model}: {error}") from error
