"""From episodes to mini-batches of rows. All weights are fixed here, before any packing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from agentrl.episode import Episode, Group, Turn
from agentrl.model.attention import Ints

Floats = NDArray[np.float32]


@dataclass(eq=False)
class Row:
    """A sequence that ends on a trained token. The other arrays have an entry for each target."""

    ids: Ints
    targets: Ints
    """The positions in `ids` of the tokens to train."""
    advantages: Floats
    weights: Floats
    engine_logprobs: Floats | None = None
    old_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None


@dataclass(frozen=True)
class MiniBatch:
    """The data of one optimizer step."""

    rows: list[Row]
    skipped_rows: int = 0


def mini_batch(groups: Sequence[Group], needs_advantage: bool) -> MiniBatch:
    """The token mean over the groups. Turns that the loss cannot touch count, but are left out."""
    episodes = [episode for group in groups for episode in group if not episode.failed]
    tokens = sum(len(turn.sampled_ids) for episode in episodes for turn in episode.turns)
    rows, skipped = [], 0
    for episode in episodes:
        for turns in _turns_by_row(episode):
            if trained := [turn for turn in turns if turn.advantage or not needs_advantage]:
                rows.append(row_of(trained, 1 / tokens))
            else:
                skipped += 1
    return MiniBatch(rows, skipped)


def row_of(turns: Sequence[Turn], weight: float) -> Row:
    """The row that trains `turns`, each of which is in the context of the last."""
    lengths = [len(turn.sampled_ids) for turn in turns]
    logprobs = [logprob for turn in turns for logprob in turn.logprobs]
    return Row(
        ids=np.array(turns[-1].context_ids + turns[-1].sampled_ids),
        targets=np.concatenate([t.context_length + np.arange(len(t.sampled_ids)) for t in turns]),
        advantages=np.repeat([turn.advantage or 0.0 for turn in turns], lengths).astype(np.float32),
        weights=np.full(sum(lengths), weight, dtype=np.float32),
        engine_logprobs=np.array(logprobs, dtype=np.float32) if logprobs else None,
    )


def _turns_by_row(episode: Episode) -> Iterator[list[Turn]]:
    starts = [i for i, turn in enumerate(episode.turns) if turn.opens_row]
    for start, stop in pairwise([*starts, len(episode.turns)]):
        yield episode.turns[start:stop]
