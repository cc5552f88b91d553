"""What the rest of AgentRL knows about an engine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from agentrl.config.playing import RolloutConfig
from agentrl.episode import Choices, FinishReason, VersionSpan
from agentrl.errors import RunError

TOP_LOGPROBS = 8
Decode = Callable[[Sequence[int]], str]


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

    @classmethod
    def of(cls, rollout: RolloutConfig) -> Sampling:
        shared = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
        return cls(**rollout.model_dump(include=shared))

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p < 1 or self.min_p > 0

    @property
    def is_plain(self) -> bool:
        return self.temperature == 1 and not self.truncates


PLAIN = Sampling()


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    max_tokens: int
    seed: int
    sampling: Sampling
    group: Hashable = None
    """Requests of one group go to one replica, whose cache holds their prefix."""
    wants_drawn: bool = False
    """Whether an engine with weights of its own is to give `drawn_logprobs`."""
    wants_routing: bool = False


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """With the token that ended it."""
    logprobs: list[float]
    """At temperature 1 with nothing truncated: the one kind that every engine can give."""
    finish_reason: FinishReason
    versions: list[VersionSpan]
    drawn_logprobs: list[float] | None = None
    """As `estimate_drawn` gives them, from an engine that was asked to."""
    routing: Choices | None = field(default=None, compare=False)
    """Likewise, in a mixture of experts. It ends with the input that gave the last of `ids`."""


@dataclass
class EngineCounters:
    prompt_tokens: int = 0
    """In all requests, cached or not."""
    prefilled_tokens: int = 0
    """Prompt tokens that went through the model."""
    sampled_tokens: int = 0
    evicted_tokens: int = 0
    retries: int = 0
    restarts: int = 0
    probe_gap: float | None = None
    """The mean log-prob gap with which the latest weight sync passed."""


class Engine(Protocol):
    capacity: int | None
    """The requests that it takes side by side. None if each one more slows all the others."""

    async def generate(self, request: Request) -> Completion: ...

    async def release(self) -> None:
        """The trainer is about to work. An engine that shares its devices leaves them."""

    async def publish(self, version: int) -> None:
        """Sample from the trainer's current weights from now on, and call them `version`."""

    def take_counters(self) -> EngineCounters:
        """The counts since the last call."""

    async def aclose(self) -> None:
        """For good. It may be called twice."""


def gap_error(what: str, gap: float, limit: float) -> RunError:
    return RunError(
        f"{what}: the engine's log-probs differ from the trainer's by {gap:.3g} on average, past "
        f"engine.max_logprob_gap ({limit:g}). The likely causes:\n"
        "  - the engine has other weights: another run shares it, or it restarted unnoticed\n"
        "  - it computes differently: quantization, another dtype, or other RoPE settings\n"
        "  - it reports log-probs after temperature or truncation, not plain ones\n"
        "  - a kernel is wrong on this machine: run `agentrl doctor`\n"
        "  - experts are routed differently in bf16: if the gap is steady, raise the limit"
    )
