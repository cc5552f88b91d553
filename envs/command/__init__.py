"""Any program as the agent: it runs in a sandbox, calls the gateway, and is scored afterwards."""

from .agent import Command

__all__ = ["Command"]
