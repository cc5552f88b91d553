"""A place for each episode to run a model's code, and tools that use it."""

from .bubblewrap import Bubblewrap
from .interface import Result, Sandbox, SandboxError, SandboxOptions, TimeBudget
from .tools import python_tool, shell_tool

__all__ = [
    "Bubblewrap",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxOptions",
    "TimeBudget",
    "python_tool",
    "shell_tool",
]
