"""Environments that an OpenEnv server hosts."""

from .env import OpenEnv

__all__ = ["OpenEnv"]
