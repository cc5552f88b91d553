"""Credit assignment: from rewards to an advantage for each turn. NumPy only."""

from agentrl.advantages.estimators import grpo
from agentrl.advantages.plain_lists import estimate
from agentrl.advantages.trajectory import Trajectory, standardize

__all__ = ["Trajectory", "estimate", "grpo", "standardize"]
