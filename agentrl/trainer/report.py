"""What a training step measured."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from statistics import fmean


@dataclass
class TrainerCounters:
    """Totals over all of a step's passes, and all ranks."""

    rows: int = 0
    skipped_rows: int = 0
    """Rows that no loss term touches."""
    row_tokens: int = 0
    """Inputs of the trained rows, as if nothing were shared."""
    forward_tokens: int = 0
    """Tokens that went through the layers with gradients."""
    scored_tokens: int = 0
    """Tokens that went through the layers without."""
    trained_tokens: int = 0
    head_positions: int = 0
    operations: int = 0
    """Floating-point, in the matmuls of all these passes. What is computed again counts once."""
    micro_batches: int = 0
    updates: int = 0
    nonfinite_updates: int = 0
    """Updates that were skipped because the gradient was not finite."""
    guarded_updates: int = 0
    """Updates that `loss.ratio_guard` skipped."""


@dataclass
class Tally:
    """What one rank saw in one pass, or the sum of such."""

    counters: TrainerCounters = field(default_factory=TrainerCounters)
    loss: float = 0.0
    token_sums: dict[str, float] = field(default_factory=dict)
    gap_tokens: int = 0
    gap_sum: float = 0.0
    gap_max: float = 0.0

    @classmethod
    def sum_of(cls, parts: Sequence["Tally"]) -> "Tally":
        names = [each.name for each in fields(TrainerCounters)]
        token_sums: Counter[str] = Counter()
        for part in parts:
            token_sums.update(part.token_sums)
        return cls(
            TrainerCounters(*(sum(getattr(p.counters, name) for p in parts) for name in names)),
            sum(part.loss for part in parts),
            dict(token_sums),
            sum(part.gap_tokens for part in parts),
            sum(part.gap_sum for part in parts),
            max(part.gap_max for part in parts),
        )

    @property
    def gap(self) -> float | None:
        return self.gap_sum / self.gap_tokens if self.gap_tokens else None

    def token_mean(self, name: str) -> float:
        return self.token_sums[name] / self.counters.trained_tokens


@dataclass
class UpdateReport:
    total: Tally = field(default_factory=Tally)
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    gap_too_wide: bool = False
    """If so, the weights were left as they were."""
    critic: dict[str, float] = field(default_factory=dict)
    routing: dict[str, float] = field(default_factory=dict)
    flops: float = 0.0
    """The operations in a second, on each device."""
    mfu: float = 0.0
    """Their share of the rate at which the device multiplies large matrices."""

    @property
    def counters(self) -> TrainerCounters:
        return self.total.counters

    def metrics(self) -> dict[str, float | None]:
        total = self.total
        return {
            "loss": mean(self.losses),
            "grad_norm": mean(self.grad_norms),
            "logprob_gap": total.gap,
            "logprob_gap_max": total.gap_max if total.gap_tokens else None,
            **{name: total.token_mean(name) for name in total.token_sums},
            **{f"trainer/{key}": count for key, count in asdict(self.counters).items()},
            **{f"trainer/{key}": share for key, share in self.routing.items()},
            "trainer/tflops": self.flops / 1e12,
            "trainer/mfu": self.mfu,
            **{f"critic/{key}": value for key, value in self.critic.items()},
        }


def mean(values: list[float]) -> float:
    if not all(map(math.isfinite, values)):
        return math.nan
    return fmean(values) if values else 0.0
