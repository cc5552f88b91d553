"""Recipe keys for the engine that samples."""

from typing import Literal

from pydantic import (
    PositiveInt,
)

from agentrl.config.section import Section


class EngineConfig(Section):
    kind: Literal["embedded"] = "embedded"
    """`embedded` samples from the trainer's own model."""
    cache_tokens: PositiveInt | None = None
    """Tokens in the KV cache. By default what fits in 1 GiB, and at least one context."""
