"""Applying a named estimator, to episodes or to plain lists."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from agentrl.advantages.estimators import ESTIMATORS, Advantages, Groups, Trajectory
from agentrl.episode import Group
from agentrl.errors import InputError, suggest
from agentrl.plugins import check_option_names

Estimator = Callable[[Groups], Advantages]


def load_estimator(name: str, options: Mapping[str, Any]) -> Estimator:
    if name not in ESTIMATORS:
        raise InputError(f"advantage.estimator: '{name}' is unknown. {suggest(name, ESTIMATORS)}")
    check_option_names("advantage", name, ESTIMATORS[name], options, skip=1)
    return partial(ESTIMATORS[name], **options)


def assign_advantages(groups: Sequence[Group], estimator: Estimator) -> None:
    """Set each turn's advantage. Failed episodes get none, and stay out of the baselines."""
    played = [[episode for episode in group if not episode.failed] for group in groups]
    trajectories = [
        [
            _trajectory([turn.reward for turn in ep.turns], [turn.state for turn in ep.turns])
            for ep in group
        ]
        for group in played
    ]
    for group, group_advantages in zip(played, estimator(trajectories), strict=True):
        for episode, advantages in zip(group, group_advantages, strict=True):
            for turn, advantage in zip(episode.turns, advantages.tolist(), strict=True):
                turn.advantage = advantage


def has_signal(group: Group) -> bool:
    """Equal totals can still differ turn by turn, so this looks at the advantages."""
    return any(turn.advantage for episode in group for turn in episode.turns)


def estimate(
    name: str,
    rewards: Sequence[Sequence[float]],
    states: Sequence[Sequence[str | None]] | None = None,
    **options: Any,
) -> list[list[float]]:
    """One group's advantages: a list of turn rewards per episode in, the same shape out."""
    if states is None:
        states = [[None] * len(episode) for episode in rewards]
    if [len(episode) for episode in states] != [len(episode) for episode in rewards]:
        raise InputError("states must have an entry for each reward.")
    group = [_trajectory(*episode) for episode in zip(rewards, states, strict=True)]
    return [advantages.tolist() for advantages in load_estimator(name, options)([group])[0]]


def _trajectory(rewards: Sequence[float], states: Sequence[str | None]) -> Trajectory:
    values = np.array(rewards, dtype=np.float64)
    if not np.isfinite(values).all():
        raise InputError(f"Rewards must be finite numbers, got {list(rewards)}.")
    return Trajectory(values, states)
