"""Nim with one pile: a two-player game that a very small model can learn by self-play."""

from .env import Nim

__all__ = ["Nim"]
