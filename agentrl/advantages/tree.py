"""Tree-GRPO's advantage, for `rollout.branching`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from agentrl.advantages.estimators import grpo
from agentrl.advantages.trajectory import Trajectory


def tree(
    groups: Sequence[Sequence[Trajectory]], normalize: bool = True
) -> list[list[NDArray[np.float64]]]:
    """The total reward standardized over the group's leaves, plus that over its own tree's."""
    advantages = grpo(groups, normalize)
    for group, of_group in zip(groups, advantages, strict=True):
        trees = defaultdict(list)
        for number, leaf in enumerate(group):
            trees[number if leaf.episode is None else leaf.episode.root].append(number)
        for leaves in trees.values():
            (within,) = grpo([[group[number] for number in leaves]], normalize)
            for number, advantage in zip(leaves, within, strict=True):
                of_group[number] += advantage
    return advantages


tree.needs_groups = True  # type: ignore[attr-defined]
