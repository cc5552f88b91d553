"""Assigning micro-batches to ranks. Every rank has all the rows, and comes to the same plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, cast

import numpy as np

from agentrl.config.cluster import DeviceKind
from agentrl.config.training import TrainerConfig
from agentrl.model.decoder import Decoder
from agentrl.trainer.memory import Footprint, free_bytes
from agentrl.trainer.packing import Branch, MicroBatch, R, Tree, expand, plan_trees, rooted

# A token costs a layer about 24 width² operations, and a key that it sees about 4 width.
_KEYS_PER_TOKEN_AND_WIDTH = 6


@dataclass(frozen=True)
class RankBatches(Generic[R]):
    trees: list[Tree[R]]
    """Those of all ranks."""
    own: list[Tree[R]]

    def __iter__(self) -> Iterator[MicroBatch[R]]:
        return map(expand, self.own)


def rank_batches(rows: Sequence[R], model: Decoder, config: TrainerConfig) -> RankBatches[R]:
    longest = max((len(row.ids) for row in rows), default=0)
    mesh, free = model.mesh, free_bytes(model.device)
    kind = cast(DeviceKind, model.device.type)
    footprint = Footprint(model.family, model.parameters, config, kind)
    tokens = footprint.micro_batch_tokens(longest, None if free is None else mesh.least(free))
    trees = plan_trees(rows, tokens, config.share_prefixes)
    if mesh.data_ranks > 1:
        trees = in_rounds(trees, mesh.data_ranks, model.config.hidden_size)
    return RankBatches(trees, trees[mesh.data_rank :: mesh.data_ranks])


def in_rounds(trees: Sequence[Tree[R]], ranks: int, width: int) -> list[Tree[R]]:
    """A multiple of `ranks` trees. Ranks meet at every layer, so each round's costs are alike."""

    def cost(branch: Branch[R]) -> float:
        pairs = (branch.keys**2 - branch.shared**2) / 2
        return branch.keys - branch.shared + pairs / (_KEYS_PER_TOKEN_AND_WIDTH * width)

    def total(tree: Tree[R]) -> float:
        return sum(map(cost, tree))

    def halves(tree: Tree[R]) -> list[Tree[R]]:
        before = np.cumsum([cost(branch) for branch in tree])[:-1]
        repeated = np.array([cost(Branch(each.row, 0)) - cost(each) for each in tree[1:]])
        place = 1 + int(np.maximum(before, total(tree) - before + repeated).argmin())
        return [tree[:place], rooted(tree[place:])]

    trees = sorted(trees, key=total, reverse=True)
    while len(trees) % ranks:
        costliest = next((i for i, tree in enumerate(trees) if len(tree) > 1), None)
        more = [[]] if costliest is None else halves(trees.pop(costliest))
        trees = sorted([*trees, *more], key=total, reverse=True)
    return list(trees)
