"""What an estimator sees of an episode, and the arithmetic that estimators share."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agentrl.advantages.read_only import read_only
from agentrl.episode import Ending, Episode

Floats = NDArray[np.float64]

EQUAL_WITHIN = 1e-9
# A few roundings of float32, in which environments often add up their rewards.
_RELATIVELY_EQUAL_WITHIN = 5e-7


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """What an estimator sees of one episode. Each array has one entry for each turn."""

    rewards: Floats
    """Each turn's reward, including any charges for length and KL."""
    states: Sequence[str | None]
    """The state key before each reply, or else a hash of the history. None matches no other turn.
    """
    tokens: NDArray[np.int64]
    """The number of sampled tokens in each reply."""
    values: Floats | None = None
    """The critic's value at the start of each turn, or None without a critic."""
    final_value: float = 0.0
    """The critic's value after the last turn if the episode was `truncated`, and otherwise 0."""
    charges: Floats | float = 0.0
    """The part of `rewards` that is a charge for length or KL."""
    episode: Episode | None = None
    """The whole episode, read-only. It is None under `estimate`."""

    def __post_init__(self) -> None:
        # Several estimators may read one trajectory.
        for array in (self.rewards, self.tokens, self.values):
            if array is not None:
                array.setflags(write=False)

    def returns(self, gamma: float = 1.0) -> Floats:
        """Return, for each turn, the discounted sum of its reward and the later rewards."""
        return discounted_sums(self.rewards, gamma)

    def uncharged(self) -> "Trajectory":
        """Return a copy whose rewards leave out the charges for length and KL."""
        return replace(self, rewards=self.rewards - self.charges, charges=0.0)


Groups = Sequence[Sequence[Trajectory]]
Advantages = list[list[Floats]]


def trajectory_of(episode: Episode) -> Trajectory:
    values = [turn.value for turn in episode.turns]
    # Past a rollout limit nothing more can be earned. Gymnasium's truncation means that it could.
    goes_on = episode.ending is Ending.TRUNCATED
    return Trajectory(
        rewards=np.array([turn.reward for turn in episode.turns], dtype=np.float64),
        states=list(_state_keys(episode)),
        tokens=np.array([max(1, len(turn.sampled_ids)) for turn in episode.turns]),
        values=None if None in values else np.array(values, dtype=np.float64),
        final_value=(episode.final_value or 0.0) if goes_on else 0.0,
        charges=np.array([sum(turn.charges.values()) for turn in episode.turns], dtype=np.float64),
        episode=read_only(episode),
    )


def standardize(
    values: ArrayLike, normalize: bool = True, counts: ArrayLike | None = None
) -> Floats:
    """Return (x - mean) / (sample standard deviation + 1e-6), or x - mean if not `normalize`.

    `counts` says how many times each value counts. A single value, or equal values, give zeros.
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
    if values.size < 2:
        return True
    size = float(np.abs(values).max())
    return bool(np.ptp(values) <= max(EQUAL_WITHIN, _RELATIVELY_EQUAL_WITHIN * size))


def discounted_sums(terms: Floats, discount: float) -> Floats:
    sums = terms.copy()
    for turn in reversed(range(len(sums) - 1)):
        sums[turn] += discount * sums[turn + 1]
    return sums


def _state_keys(episode: Episode) -> Iterator[str]:
    """One observation, such as "No.", can follow any history, so it alone identifies no state."""
    history = blake2b(digest_size=8)
    for turn in episode.turns:
        seen, calls = turn.observation, turn.action.tool_calls
        # Without the call ids, which only count the calls so far.
        shown = seen if isinstance(seen, str) else [(each.role, each.text) for each in seen]
        history.update(json.dumps(shown).encode())
        yield f"history {history.hexdigest()}" if turn.state is None else turn.state
        done = [turn.action, *((call.name, call.arguments) for call in calls)]
        history.update(json.dumps(done).encode())
