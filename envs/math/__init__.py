"""Math problems with checkable answers."""

from .env import Math
from .grading import grade

__all__ = ["Math", "grade"]
