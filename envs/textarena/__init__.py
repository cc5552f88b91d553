"""TextArena's games."""

from .env import TextArena

__all__ = ["TextArena"]
