"""Wordle."""

from .env import Wordle

__all__ = ["Wordle"]
