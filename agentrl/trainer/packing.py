"""Packing rows as prefix trees, so that what they share is computed once.

Sorted rows are a trie in depth-first order: a row shares no more with any earlier row than with
the one just before it. So a plan needs only that length for each row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from agentrl.model.attention import Ints, Layout, Segment
from agentrl.trainer.rows import Row

# Sharing shrinks the queries but hardly the keys, so those have a cap of their own.
_KEYS_PER_QUERY_TOKEN = 32
# The most that Ascend's fused attention takes.
_MAX_SEGMENTS = 1024


class Branch(NamedTuple):
    row: Row
    shared: int
    """How many leading inputs it has in common with the row before it."""


@dataclass(frozen=True)
class MicroBatch:
    rows: list[Row]
    tokens: Ints
    layout: Layout
    nodes: Ints
    """For each target of each row, the token that predicts it. Shared tokens appear repeatedly."""
    labels: Ints


def micro_batches(rows: Sequence[Row], max_tokens: int, share: bool) -> Iterator[MicroBatch]:
    """Each is expanded only when its turn comes. A row over `max_tokens` goes alone."""
    branches = _trie(rows) if share else [Branch(row, 0) for row in rows]
    start = 0
    while start < len(branches):
        stop = _cut(branches, start, max_tokens)
        yield _expand([Branch(branches[start].row, 0), *branches[start + 1 : stop]])
        start = stop


def _inputs(row: Row) -> Ints:
    return row.ids[:-1]  # the last token is only a label


def _trie(rows: Sequence[Row]) -> list[Branch]:
    branches, previous = [], np.empty(0, dtype=np.int64)
    for row in sorted(rows, key=lambda row: _inputs(row).astype(">u4").tobytes()):
        inputs = _inputs(row)
        length = min(len(inputs), len(previous))
        differs = np.flatnonzero(inputs[:length] != previous[:length])
        branches.append(Branch(row, int(differs[0]) if len(differs) else length))
        previous = inputs
    return branches


def _cut(branches: Sequence[Branch], start: int, max_tokens: int) -> int:
    """Where the micro-batch from `start` ends: once it is half full, where least is shared."""
    queries = keys = len(_inputs(branches[start].row))
    segments, best = 1, None
    for stop in range(start + 1, len(branches)):
        row, shared = branches[stop]
        length = len(_inputs(row))
        if length == shared:  # the same inputs again cost nothing
            continue
        if 2 * queries >= max_tokens and (best is None or shared <= branches[best].shared):
            best = stop
        queries, keys, segments = queries + length - shared, keys + length, segments + 1
        too_many_keys = keys > _KEYS_PER_QUERY_TOKEN * max_tokens
        if queries > max_tokens or too_many_keys or segments > _MAX_SEGMENTS:
            return stop if best is None else best
    return len(branches)


def _expand(branches: Sequence[Branch]) -> MicroBatch:
    tokens, segments, nodes = [], [], []
    path, total = np.empty(0, dtype=np.int64), 0
    for row, shared in branches:
        suffix = _inputs(row)[shared:]
        path = np.concatenate([path[:shared], total + np.arange(len(suffix))])
        total += len(suffix)
        if len(suffix):
            tokens.append(suffix)
            segments.append(Segment(len(suffix), path))
        nodes.append(path[row.targets - 1])
    rows = [branch.row for branch in branches]
    labels = np.concatenate([row.ids[row.targets] for row in rows])
    return MicroBatch(
        rows, np.concatenate(tokens), Layout.of(segments), np.concatenate(nodes), labels
    )
