"""Showing a loss whole episodes, whose rows may lie in several micro-batches and on several ranks.

Each micro-batch's loss is then taken over its own tokens and, without their gradients, the rest of
its episodes'. Since the chain rule adds up over tokens, the sum of these gradients is exact.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from agentrl.model.parallel import Mesh
from agentrl.trainer.balancing import RankBatches
from agentrl.trainer.packing import MicroBatch
from agentrl.trainer.rows import Row
from agentrl.trainer.tokens import Tokens


class SplitEpisodes:
    @torch.no_grad()
    def __init__(
        self, rows: RankBatches[Row], score: Callable[[MicroBatch[Row]], Tokens | None], mesh: Mesh
    ) -> None:
        """It costs a pass, if any episode is split. `score` gives None for a filler."""
        counts = Counter(n for tree in rows.trees for n in {row.episode for row, _ in tree})
        split, own = {episode for episode, count in counts.items() if count > 1}, []
        for batch in rows if split else ():
            tokens, starts = score(batch), accumulate(len(row.targets) for row in batch.rows)
            for row, stop in zip(batch.rows, starts, strict=True):
                if tokens is not None and row.episode in split:
                    part = tokens.mapped(partial(_copy, slice(stop - len(row.targets), stop)))
                    own.append((row.episode, _name(row), part))
        self._parts = defaultdict[int, dict[int, Tokens]](dict)
        for of_rank in mesh.from_data_ranks(own) if split else ():
            for episode, name, part in of_rank:
                self._parts[episode][name] = part

    def rest_of(self, batch: MicroBatch[Row]) -> list[Tokens]:
        here, episodes = set(map(_name, batch.rows)), sorted({row.episode for row in batch.rows})
        return [part for n in episodes for name, part in self._parts[n].items() if name not in here]


def _name(row: Row) -> int:
    return int(row.turns[0])


def _copy(part: slice, values: Tensor) -> Tensor:
    return values[part].to("cpu", copy=True)
