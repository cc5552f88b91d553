"""Reasoning Gym's generated tasks."""

from .env import ReasoningGym

__all__ = ["ReasoningGym"]
