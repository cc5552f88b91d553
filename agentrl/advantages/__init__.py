"""Credit assignment: from rewards to an advantage for each turn. NumPy only."""

from agentrl.advantages.credit import estimate

__all__ = ["estimate"]
