"""Questions about a person's simulated apps, in the manner of GAIA2's search split."""

from .env import Search

__all__ = ["Search"]
