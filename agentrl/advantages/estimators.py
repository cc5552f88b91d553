"""An estimator maps a step's groups to one number per turn, in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Trajectory:
    """What an estimator sees of an episode, an entry for each turn."""

    rewards: Floats
    states: Sequence[str | None]


Groups = Sequence[Sequence[Trajectory]]
Advantages = list[list[Floats]]


def grpo(groups: Groups, normalize: bool = True) -> Advantages:
    """Each turn gets its episode's total reward, standardized over the group."""
    advantages = []
    for group in groups:
        scores = _standardize(np.array([episode.rewards.sum() for episode in group]), normalize)
        pairs = zip(group, scores, strict=True)
        advantages.append([np.full_like(episode.rewards, score) for episode, score in pairs])
    return advantages


def per_step(groups: Groups, normalize: bool = True, gamma: float = 1.0) -> Advantages:
    """Turn t gets its return, standardized over the group's episodes that reach turn t."""
    advantages = [[_returns(episode.rewards, gamma) for episode in group] for group in groups]
    for group in advantages:
        for turn in range(max(map(len, group), default=0)):
            reaching = [episode for episode in group if turn < len(episode)]
            scores = _standardize(np.array([episode[turn] for episode in reaching]), normalize)
            for episode, score in zip(reaching, scores, strict=True):
                episode[turn] = score
    return advantages


ESTIMATORS: dict[str, Callable[..., Advantages]] = {"grpo": grpo, "per_step": per_step}


def _standardize(values: Floats, normalize: bool) -> Floats:
    # Without this test, division would turn rounding errors into advantages.
    if len(values) < 2 or np.ptp(values) <= 1e-9:
        return np.zeros_like(values)
    centred: Floats = values - values.mean()
    return centred / (values.std(ddof=1) + 1e-6) if normalize else centred


def _returns(rewards: Floats, gamma: float) -> Floats:
    returns = rewards.copy()
    for turn in reversed(range(len(returns) - 1)):
        returns[turn] += gamma * returns[turn + 1]
    return returns
