"""Gymnasium's games with discrete actions and a text rendering."""

from .env import Gym

__all__ = ["Gym"]
