"""From episodes to mini-batches of rows. All weights are fixed here, before any packing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np
from numpy.typing import NDArray

from agentrl.config.loss import LossConfig
from agentrl.episode import Episode, Group, Turn, played
from agentrl.model.attention import Ints
from agentrl.trainer.token_ids import TokenIds

Floats = NDArray[np.float32]
OPTIONAL_COLUMNS = frozenset({"advantage", "weight"})
"""Any other column is on all of a step's turns, or on none."""


@dataclass(eq=False)
class Targets:
    """A sequence, and where the head is read: at the token before each of `targets`."""

    ids: TokenIds
    targets: Ints


@dataclass(eq=False)
class Row(Targets):
    """It ends on a trained token. The other arrays have an entry for each target."""

    advantages: Floats
    weights: Floats
    columns: dict[str, Floats]
    sequences: Ints
    """The number of the token's `loss.sequence` in its mini-batch."""
    versions: Ints
    engine_logprobs: Floats | None = None
    engine_drawn_logprobs: Floats | None = None
    old_logprobs: Floats | None = None
    engine_log_ratio: Floats | None = None
    reference_logprobs: Floats | None = None


@dataclass(frozen=True)
class MiniBatch:
    """The data of one optimizer step."""

    rows: list[Row]
    skipped_rows: int = 0


def mini_batch(groups: Sequence[Group], loss: LossConfig | None) -> MiniBatch:
    """Turns that the loss cannot touch are left out, but count in the denominators.

    Tokens of weight 0 count nowhere.
    """
    counted = [(ep, n) for ep in played(groups) if (n := sum(map(_counted_tokens, ep.turns)))]
    unit, tokens, numbers = loss and loss.sequence_unit, sum(n for _, n in counted), count()
    rows, skipped, touches_all = [], 0, loss is None or loss.touches_every_turn
    for number, (episode, length) in enumerate(counted):
        weight = 1 / tokens
        if loss is not None and loss.aggregation != "token_mean":
            divisor = length if loss.aggregation == "episode_mean" else loss.divisor
            weight = 1 / (len(counted) * divisor)
        # An episode's ratio is over all its turns, with an advantage or not.
        whole = touches_all or (unit == "episode" and any(t.has_advantage for t in episode.turns))
        for ids, turns in turns_by_row(episode):
            if trained := [t for t in turns if (whole or t.has_advantage) and _counted_tokens(t)]:
                sequences = [next(numbers) if unit == "turn" else number for _ in trained]
                rows.append(row_of(ids, trained, weight, sequences))
            else:
                skipped += 1
    return MiniBatch(rows, skipped)


def _counted_tokens(turn: Turn) -> int:
    weights = turn.columns.get("weight")
    return len(turn.sampled_ids) if weights is None else int(np.count_nonzero(weights))


def _column(turns: Sequence[Turn], name: str) -> Floats:
    def usual(turn: Turn) -> Floats:
        return np.full(len(turn.sampled_ids), 1 if name == "weight" else turn.advantage or 0)

    parts = [turn.columns[name] if name in turn.columns else usual(turn) for turn in turns]
    return np.concatenate(parts).astype(np.float32)


def row_of(
    ids: TokenIds, turns: Sequence[Turn], weight: float = 0, sequences: Sequence[int] | None = None
) -> Row:
    """The row that trains `turns`, all of which are within `ids`."""
    lengths = [len(turn.sampled_ids) for turn in turns]
    logprobs = [logprob for turn in turns for logprob in turn.logprobs]
    drawn = [logprob for turn in turns for logprob in turn.drawn_logprobs or ()]
    spans = np.array([span for turn in turns for span in turn.versions], np.int64).reshape(-1, 2)
    return Row(
        ids=ids.continued(turns[-1].context_length + lengths[-1]),
        targets=np.concatenate([t.context_length + np.arange(len(t.sampled_ids)) for t in turns]),
        advantages=_column(turns, "advantage"),
        weights=np.float32(weight) * _column(turns, "weight"),
        columns={name: _column(turns, name) for name in turns[0].columns.keys() - OPTIONAL_COLUMNS},
        sequences=np.repeat(sequences or [0] * len(turns), lengths),
        versions=np.repeat(spans[:, 1], spans[:, 0]),
        engine_logprobs=np.array(logprobs, dtype=np.float32) if logprobs else None,
        engine_drawn_logprobs=np.array(drawn, dtype=np.float32) if drawn else None,
    )


def turns_by_row(episode: Episode) -> Iterator[tuple[TokenIds, list[Turn]]]:
    """Each row's ids, through its last reply, and its turns."""
    ids, starts = TokenIds(), [i for i, turn in enumerate(episode.turns) if turn.opens_row]
    for start, stop in pairwise([*starts, len(episode.turns)]):
        turns = episode.turns[start:stop]
        more = [token for turn in turns for token in turn.added_ids + turn.sampled_ids]
        ids = ids.continued(turns[0].kept, more)
        yield ids, turns
