"""Multi-hop search with one reward at its end, in which no state recurs."""

from .env import Hops

__all__ = ["Hops"]
