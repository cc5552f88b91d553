"""What a training step measured."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from statistics import fmean


@dataclass
class TrainerCounters:
    """Totals over all of a step's passes."""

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
    micro_batches: int = 0
    updates: int = 0
    nonfinite_updates: int = 0
    """Updates that were skipped because the gradient was not finite."""


@dataclass
class UpdateReport:
    counters: TrainerCounters = field(default_factory=TrainerCounters)
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    token_sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    logprob_gaps: list[float] = field(default_factory=list)

    def metrics(self) -> dict[str, float | None]:
        gaps = self.logprob_gaps
        return {
            "loss": _mean(self.losses),
            "grad_norm": _mean(self.grad_norms),
            "logprob_gap": _mean(gaps) if gaps else None,
            "logprob_gap_max": max(gaps, default=None),
            **{key: total / self.counters.trained_tokens for key, total in self.token_sums.items()},
            **{f"trainer/{key}": count for key, count in asdict(self.counters).items()},
        }


def _mean(values: list[float]) -> float:
    if not all(map(math.isfinite, values)):
        return math.nan
    return fmean(values) if values else 0.0
