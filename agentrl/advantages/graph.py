"""Values from the graph that a group's episodes make when their equal states are merged."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from agentrl.advantages.estimators import grpo
from agentrl.advantages.trajectory import Trajectory, standardize


def graph(
    groups: Sequence[Sequence[Trajectory]],
    normalize: bool = True,
    gamma: float = 0.95,
    step_weight: float = 1.0,
) -> list[list[NDArray[np.float64]]]:
    """GRPO's advantage, plus the turn's Q standardized over the group's turns in the same state."""
    advantages = grpo(groups, normalize)
    for group, of_group in zip(groups, advantages, strict=True):
        leaving = defaultdict(list)
        for number, episode in enumerate(group):
            for turn, state in enumerate(episode.states):
                leaving[state].append((number, turn))
        merged = [turns for state, turns in leaving.items() if state is not None and len(turns) > 1]
        for turns, (q, uncharged) in zip(merged, _q_values(group, merged, gamma), strict=True):
            # As in `grpo`, charges for length and KL alone are not blown up to full size.
            scores = standardize(q, normalize and bool(standardize(uncharged).any()))
            for (number, turn), score in zip(turns, scores, strict=True):
                of_group[number][turn] += step_weight * score
    return advantages


def _q_values(
    group: Sequence[Trajectory], merged: list[list[tuple[int, int]]], gamma: float
) -> list[NDArray[np.float64]]:
    """For each merged state, its turns' Q with and without the charges.

    A turn's Q is what is paid until the next merged state, plus that state's discounted value. So
    only merged states are unknowns. The last row stands for the end, whose value is 0.
    """
    state_at = {place: state for state, turns in enumerate(merged) for place in turns}
    paths, system, means = {}, np.eye(len(merged) + 1), np.zeros((len(merged) + 1, 2))
    for number, episode in enumerate(group):
        rewards = np.stack([episode.rewards, episode.uncharged().rewards], axis=1)
        paid, discount, reached = np.zeros(2), 1.0, len(merged)
        for turn in reversed(range(len(rewards))):
            paid, discount = rewards[turn] + gamma * paid, gamma * discount
            if (state := state_at.get((number, turn))) is not None:
                paths[number, turn] = paid, discount, reached
                means[state] += paid / len(merged[state])
                system[state, reached] -= discount / len(merged[state])
                paid, discount, reached = np.zeros(2), 1.0, state
    values = np.linalg.solve(system, means)
    q = {place: paid + discount * values[end] for place, (paid, discount, end) in paths.items()}
    return [np.transpose([q[place] for place in turns]) for turns in merged]


graph.needs_groups = True  # type: ignore[attr-defined]
