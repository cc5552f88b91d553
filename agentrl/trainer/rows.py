"""From episodes to mini-batches of rows. All weights are fixed here, before any packing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agentrl.config.loss import LossConfig
from agentrl.episode import Episode, Group, Turn, copies_of_turns, played
from agentrl.model.attention import Ints
from agentrl.trainer.token_ids import TokenIds

Floats = NDArray[np.float32]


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
    episode: int
    """Its number in the mini-batch."""
    turns: Ints
    """Likewise, of the token's turn."""
    versions: Ints
    last_turn: Turn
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

    Tokens of weight 0 count nowhere, nor do untrained turns and the copies of a shared one.
    """
    episodes = played(groups)
    counts = [list(map(_counted_tokens, episode.turns)) for episode in episodes]
    for places in copies_of_turns(episodes):
        places = [(n, turn) for n, turn in places if counts[n][turn]]
        inherited = [(n, turn) for n, turn in places if episodes[n].inherits(turn)]
        for number, turn in inherited[inherited == places :]:  # one stands in for a dropped root
            counts[number][turn] = 0
    counted = [(episode, own) for episode, own in zip(episodes, counts, strict=True) if any(own)]
    tokens, numbers = sum(map(sum, counts)), count()
    touches_all = loss is None or loss.touches_every_turn
    rows, skipped, unit = [], 0, loss and loss.sequence_unit
    for number, (episode, own) in enumerate(counted):
        weight = 1 / tokens
        if loss is not None and loss.aggregation != "token_mean":
            divisor = sum(own) if loss.aggregation == "episode_mean" else loss.divisor
            weight = 1 / (len(counted) * divisor)
        # An episode's ratio is over all its turns, with an advantage or not.
        whole = touches_all or (unit == "episode" and any(t.has_advantage for t in episode.turns))
        is_counted = iter(own)
        for ids, turns in turns_by_row(episode):
            if trained := [t for t in turns if next(is_counted) and (whole or t.has_advantage)]:
                row = row_of(ids, trained, weight, number, numbers)
                for name in loss_columns(trained[0]) if loss and loss.is_users_own else ():
                    row.columns[name] = _joined(turn.columns[name] for turn in trained)
                rows.append(row)
            else:
                skipped += 1
    return MiniBatch(rows, skipped)


def loss_columns(turn: Turn) -> set[str]:
    """The names of those that a user's loss is shown. All of a step's turns must have the same."""
    return {name for name in turn.columns if name.split("/")[0] != "advantage"} - {"weight"}


def _counted_tokens(turn: Turn) -> int:
    weights = turn.columns.get("weight")
    tokens = len(turn.sampled_ids) if weights is None else int(np.count_nonzero(weights))
    return tokens if turn.trained else 0


def _joined(parts: Iterable[ArrayLike]) -> Floats:
    return np.concatenate(list(parts)).astype(np.float32)


def row_of(
    ids: TokenIds,
    turns: Sequence[Turn],
    weight: float = 0,
    episode: int = 0,
    numbers: Iterator[int] | None = None,
) -> Row:
    """The row that trains `turns`, all of which are within `ids`. They take the next `numbers`."""
    lengths = [len(turn.sampled_ids) for turn in turns]
    logprobs = [logprob for turn in turns for logprob in turn.logprobs]
    drawn = [logprob for turn in turns for logprob in turn.drawn_logprobs or ()]
    spans = np.array([span for turn in turns for span in turn.versions], np.int64).reshape(-1, 2)
    weights = (turn.columns.get("weight", np.ones(len(turn.sampled_ids))) for turn in turns)
    return Row(
        ids=ids.continued(turns[-1].context_length + lengths[-1]),
        targets=np.concatenate([t.context_length + np.arange(len(t.sampled_ids)) for t in turns]),
        advantages=_joined(turn.token_advantages for turn in turns),
        weights=np.float32(weight) * _joined(weights),
        columns={},
        episode=episode,
        turns=np.repeat(list(islice(numbers or count(), len(turns))), lengths),
        versions=np.repeat(spans[:, 1], spans[:, 0]),
        last_turn=turns[-1],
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
