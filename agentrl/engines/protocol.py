"""What the rest of AgentRL knows about an engine."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from agentrl.episode import FinishReason, VersionSpan


@dataclass(frozen=True)
class Sampling:
    """All that shapes a reply. A checkpoint's own generation settings never apply."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    max_tokens: int
    seed: int
    sampling: Sampling
    group: Hashable = None
    """Requests of one group go to one replica, whose cache holds their prefix."""


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """With the token that ended it."""
    logprobs: list[float]
    """At temperature 1 with nothing truncated: the one kind that every engine can give."""
    finish_reason: FinishReason
    versions: list[VersionSpan]


@dataclass
class EngineCounters:
    prompt_tokens: int = 0
    """In all requests, cached or not."""
    prefilled_tokens: int = 0
    """Prompt tokens that went through the model."""
    sampled_tokens: int = 0
    evicted_tokens: int = 0


class Engine(Protocol):
    async def generate(self, request: Request) -> Completion: ...

    async def publish(self, version: int) -> None:
        """Sample from the trainer's current weights from now on, and call them `version`."""

    def take_counters(self) -> EngineCounters:
        """The counts since the last call."""
