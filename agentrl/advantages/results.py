"""What an estimator returns: checked, and made one for the turns that branches share."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from agentrl.advantages.trajectory import Floats, Groups, Trajectory
from agentrl.episode import Group, Turn, copies_of_turns, played
from agentrl.errors import InputError

Credit = float | Floats
"""A turn's: one number, or one for each of its tokens."""
Credits = list[list[list[Credit]]]
"""By group, episode and turn."""


class _LengthError(ValueError):
    pass


def checked_credits(name: str, result: Any, groups: Groups) -> Credits:
    try:
        credits = [
            [_of_episode(*pair) for pair in zip(of_group, group, strict=True)]
            for of_group, group in zip(result, groups, strict=True)
        ]
    except FloatingPointError:
        raise InputError(
            f"The estimator {name} returned an advantage that is not finite."
        ) from None
    except (TypeError, ValueError) as error:
        given = error if isinstance(error, _LengthError) else reprlib.repr(result)
        raise InputError(
            f"The estimator {name} must return, for each group and each of its episodes, a number "
            f"for each turn, or one for each of a turn's tokens. It returned {given}."
        ) from None
    for of_group, group in zip(credits, groups, strict=True):
        _average_copies(of_group, group)
    return credits


def average_shared_turns(groups: Sequence[Group]) -> None:
    """Only one copy is trained, so it must hold what a scorer or a loop gave all of them."""
    episodes = played(groups)
    for places in copies_of_turns(episodes):
        copies = [episodes[number].turns[turn] for number, turn in places]
        copies = [turn for turn in copies if turn.trained]
        if any((turn.token_advantages != copies[0].token_advantages).any() for turn in copies[1:]):
            _average(copies)


def _average(copies: list[Turn]) -> None:
    names = {name for turn in copies for name in turn.columns if name.split("/")[0] == "advantage"}
    owns, size = [turn.advantage or 0.0 for turn in copies], len(copies[0].sampled_ids)
    for name in names:
        unset = owns if name == "advantage" else [0.0] * len(copies)
        pairs = zip(copies, unset, strict=True)
        mean = np.mean([np.full(size, turn.columns.get(name, own)) for turn, own in pairs], axis=0)
        for turn in copies:
            turn.columns[name] = mean.tolist()
    for turn in copies:
        turn.advantage, turn.estimated_mean = float(np.mean(owns)), None


def by_turn(credits: Sequence[Credit]) -> Floats:
    return np.array([each if isinstance(each, float) else each.mean() for each in credits])


def _of_episode(given: Any, episode: Trajectory) -> list[Credit]:
    credits: list[Credit] = []
    for each, tokens in zip(given, episode.tokens, strict=True):
        if (numbers := np.array(each, dtype=np.float64)).shape not in ((), (tokens,)):
            raise _LengthError(f"{numbers.size} numbers for a turn of {tokens} tokens")
        credits.append(numbers if numbers.ndim else float(numbers))
    if not np.isfinite(by_turn(credits)).all():
        raise FloatingPointError
    return credits


def _average_copies(credits: list[list[Credit]], group: Sequence[Trajectory]) -> None:
    """A shared turn was one choice, and led to all the leaves below it."""
    for places in copies_of_turns([each.episode for each in group if each.episode is not None]):
        mean = sum(credits[episode][turn] for episode, turn in places) / len(places)
        for episode, turn in places:
            credits[episode][turn] = mean
