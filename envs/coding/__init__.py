"""Programming problems, graded by hidden tests."""

from .env import Code

__all__ = ["Code"]
