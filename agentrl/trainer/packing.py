"""Packing rows as prefix trees, so that what they share is computed once.

Sorted rows are a trie in depth-first order: a row shares no more with any earlier row than with
the one just before it. So a plan needs only that length for each row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from agentrl.model.attention import Ints, Layout, Segment
from agentrl.model.kernels.ascend import MAX_SEGMENTS
from agentrl.trainer.rows import Floats, Targets
from agentrl.trainer.token_ids import TokenIds

R = TypeVar("R", bound=Targets)


class Branch(NamedTuple, Generic[R]):
    row: R
    shared: int
    """How many leading inputs it has in common with the row before it."""

    @property
    def keys(self) -> int:
        return len(self.row.ids) - 1  # the last token is only a label


Tree = list[Branch[R]]
"""The plan of a micro-batch, to be expanded only when its turn comes."""


@dataclass(frozen=True)
class MicroBatch(Generic[R]):
    rows: list[R]
    tokens: Ints
    layout: Layout
    nodes: Ints
    """For each target of each row, the token that predicts it. Shared tokens appear repeatedly."""
    labels: Ints


def max_keys(max_tokens: int) -> int:
    """Sharing shrinks the queries but hardly the keys, since each row gathers its own again."""
    return 8 * max_tokens + 2**14


def plan_trees(rows: Sequence[R], max_tokens: int, share: bool) -> list[Tree[R]]:
    """A row over `max_tokens` makes its micro-batch longer."""
    branches = _trie(rows) if share else [Branch(row, 0) for row in rows]
    trees, start = [], 0
    while start < len(branches):
        stop = _cut(branches, start, max_tokens)
        trees.append(rooted(branches[start:stop]))
        start = stop
    return trees


def rooted(branches: Sequence[Branch[R]]) -> Tree[R]:
    return [Branch(branches[0].row, 0), *branches[1:]]


def _trie(rows: Sequence[R]) -> list[Branch[R]]:
    branches, previous = [], TokenIds()
    with_inputs = [(row.ids.continued(len(row.ids) - 1), row) for row in rows]
    for inputs, row in sorted(with_inputs, key=lambda pair: pair[0].blocks):
        branches.append(Branch(row, inputs.shared_with(previous)))
        previous = inputs
    return branches


def _cut(branches: Sequence[Branch[R]], start: int, max_tokens: int) -> int:
    """Where the micro-batch from `start` ends: once it is half full, where least is shared."""
    queries = keys = branches[start].keys
    segments, best, room = 1, None, max_tokens
    # A long prefix that is computed again fills nothing, or each row would be half a micro-batch.
    again = branches[start].shared if 4 * branches[start].shared > max_tokens else 0
    for stop in range(start + 1, len(branches)):
        length, shared = branches[stop].keys, branches[stop].shared
        if length == shared:  # the same inputs again cost nothing
            continue
        if 2 * queries >= room + again and (best is None or shared <= branches[best].shared):
            best = stop
        queries, keys, segments = queries + length - shared, keys + length, segments + 1
        # Rows that are too long anyway may add a quarter, or they would share nothing.
        if length > max_tokens and 2 * shared > length:
            room = max(room, length + length // 4)
        if queries > room or keys > max_keys(room) or segments > MAX_SEGMENTS:
            return stop if best is None else best
    return len(branches)


def expand(tree: Tree[R]) -> MicroBatch[R]:
    """An empty tree gives a filler: one token, and no target."""
    path, total = np.empty(0, dtype=np.int64), 0
    if not tree:
        token = np.zeros(1, dtype=np.int64)
        return MicroBatch([], token, Layout.of([Segment(1, token)]), path, path)
    tokens, segments, nodes, labels = [], [], [], []
    for row, shared in tree:
        ids = row.ids.array()
        suffix = ids[shared:-1].copy()  # a view would keep the whole row
        path = np.concatenate([path[:shared], total + np.arange(len(suffix))])
        total += len(suffix)
        if len(suffix):
            tokens.append(suffix)
            segments.append(Segment(len(suffix), path))
        nodes.append(path[row.targets - 1])
        labels.append(ids[row.targets])
    return MicroBatch(
        [branch.row for branch in tree],
        np.concatenate(tokens),
        Layout.of(segments),
        np.concatenate(nodes),
        np.concatenate(labels),
    )


def by_row(batch: MicroBatch[R], values: Tensor) -> list[tuple[R, Floats]]:
    """Each row with its targets' part of `values`."""
    parts = np.split(values.detach().cpu().numpy(), np.cumsum([len(r.targets) for r in batch.rows]))
    return list(zip(batch.rows, parts[:-1], strict=True))
