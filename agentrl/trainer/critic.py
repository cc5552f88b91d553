"""A second copy of the model, whose head gives a value where each turn begins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from agentrl.config.training import TrainerConfig
from agentrl.episode import Ending, Episode, Group, played
from agentrl.model.attention import Ints
from agentrl.model.decoder import Decoder
from agentrl.trainer import head
from agentrl.trainer.balancing import RankBatches, rank_batches
from agentrl.trainer.optimizer import Optimizer
from agentrl.trainer.packing import by_row
from agentrl.trainer.report import mean
from agentrl.trainer.rows import Targets, turns_by_row


@dataclass(eq=False)
class _Row(Targets):
    places: Ints
    """In the list of all values: for each episode, one before each turn and one after the last."""
    is_start: Ints
    """A target is a turn's start, or its end. An end learns the next start's value."""


class Critic:
    """After an episode's last turn no context is built, so its value is read at the reply's end."""

    def __init__(self, model: Decoder, config: TrainerConfig) -> None:
        self.optimizer = Optimizer(model, config)
        self._model, self._config = model, config

    @torch.no_grad()
    def values(self, groups: Sequence[Group]) -> list[list[float]]:
        """For each episode that was played: a value for each turn, and one after the last."""
        episodes = played(groups)
        ends = np.cumsum([len(episode.turns) + 1 for episode in episodes], dtype=np.int64)
        found = np.zeros(ends.max(initial=0))
        for batch in self._batches(episodes):
            for row, values in by_row(batch, head.values(self._model, batch)):
                wanted = (row.is_start == 1) | np.isin(row.places + 1, ends)
                found[row.places[wanted]] = values[wanted]
        found = np.sum(self._model.mesh.from_data_ranks(found), axis=0)
        return [part.tolist() for part in np.split(found, ends)[:-1]]

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float]:
        """Regress on each turn's `value_target`."""
        size = self._config.mini_batch_tasks or max(len(groups), 1)
        batches = []
        for start in range(0, len(groups), size):
            if episodes := played(groups[start : start + size]):
                batches.append(
                    (self._batches(episodes), np.concatenate([*map(_targets, episodes)]))
                )
        losses, norms = [], []
        for rows, wanted in batches * self._config.passes:
            count = sum(np.isfinite(wanted[b.row.places]).sum() for t in rows.trees for b in t)
            total = 0.0
            for batch in rows:
                values = head.values(self._model, batch)
                goal = values.new_tensor([x for row in batch.rows for x in wanted[row.places]])
                loss = (values - goal)[goal.isfinite()].square().sum() / (2 * count)
                loss.backward()
                total += loss.item()
            losses.append(sum(self._model.mesh.from_data_ranks(total)))
            norms.append(self.optimizer.step(lr))
        return {"loss": mean(losses), "grad_norm": mean(norms)}

    def _batches(self, episodes: Sequence[Episode]) -> RankBatches[_Row]:
        rows = []
        firsts = accumulate((len(episode.turns) + 1 for episode in episodes), initial=0)
        for episode, place in zip(episodes, firsts, strict=False):
            for ids, turns in turns_by_row(episode):
                starts = np.array([turn.context_length for turn in turns])
                ends = starts + [len(turn.sampled_ids) for turn in turns]
                places = place + np.arange(len(turns))
                place += len(turns)
                row = _Row(
                    ids=ids.continued(len(ids), [0]),  # a label
                    targets=np.concatenate([starts, ends]),
                    places=np.concatenate([places, places + 1]),
                    is_start=np.repeat([1, 0], len(turns)),
                )
                rows.append(row)
        return rank_batches(rows, self._model, self._config)


def _targets(episode: Episode) -> list[float]:
    after = 0.0 if episode.ending is Ending.TERMINATED else math.nan  # past a cut it is unknown
    return [*(turn.scores["value_target"] for turn in episode.turns), after]
