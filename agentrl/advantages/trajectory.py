"""What an estimator sees of an episode, and the arithmetic that estimators share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agentrl.episode import Ending, Episode, Turn

Floats = NDArray[np.float64]

EQUAL_WITHIN = 1e-9


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """One episode, with an entry for each turn."""

    rewards: Floats
    states: Sequence[str | None]
    """The state key before the reply, or else the observation. None matches no other turn."""
    tokens: NDArray[np.int64]
    """How many the reply sampled."""
    values: Floats | None = None
    """The critic's, where the turn begins. None without a critic."""
    final_value: float = 0.0
    """The critic's value after the last turn if the episode was cut short, and otherwise 0."""

    def __post_init__(self) -> None:
        # Several estimators may read one trajectory.
        for array in (self.rewards, self.tokens, self.values):
            if array is not None:
                array.setflags(write=False)

    def returns(self, gamma: float = 1.0) -> Floats:
        """For each turn, the discounted sum of its reward and the later ones."""
        return discounted_sums(self.rewards, gamma)


Groups = Sequence[Sequence[Trajectory]]
Advantages = list[list[Floats]]


def trajectory_of(episode: Episode) -> Trajectory:
    values = [turn.value for turn in episode.turns]
    cut_short = episode.ending is not Ending.TERMINATED
    return Trajectory(
        rewards=np.array([turn.reward for turn in episode.turns], dtype=np.float64),
        states=[_state_key(turn) for turn in episode.turns],
        tokens=np.array([max(1, len(turn.sampled_ids)) for turn in episode.turns]),
        values=None if None in values else np.array(values, dtype=np.float64),
        final_value=(episode.final_value or 0.0) if cut_short else 0.0,
    )


def standardize(
    values: ArrayLike, normalize: bool = True, counts: ArrayLike | None = None
) -> Floats:
    """(x - mean) / (sample standard deviation + 1e-6), or x - mean if not `normalize`.

    Each value counts `counts` times. One value, or equal ones, give exact zeros.
    """
    numbers = np.asarray(values, dtype=np.float64)
    if is_flat(numbers):  # or division would turn rounding errors into advantages
        return np.zeros_like(numbers)
    weights = np.ones_like(numbers) if counts is None else np.asarray(counts, dtype=np.float64)
    total = weights.sum()
    centred: Floats = numbers - (weights * numbers).sum() / total
    deviation = float(np.sqrt((weights * centred**2).sum() / (total - 1)))
    return centred / (deviation + 1e-6) if normalize else centred


def is_flat(values: Floats) -> bool:
    return values.size < 2 or bool(np.ptp(values) <= EQUAL_WITHIN)


def discounted_sums(terms: Floats, discount: float) -> Floats:
    sums = terms.copy()
    for turn in reversed(range(len(sums) - 1)):
        sums[turn] += discount * sums[turn + 1]
    return sums


def _state_key(turn: Turn) -> str:
    if turn.state is not None:
        return turn.state
    if isinstance(turn.observation, str):
        return turn.observation
    # Without the call ids, which only count the calls so far.
    return json.dumps([(message.role, message.content) for message in turn.observation])
