"""A long text game with one reward at its end, in which states recur."""

from .env import Errand

__all__ = ["Errand"]
