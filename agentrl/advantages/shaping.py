"""Changes to the rewards, made before an estimator sees them."""

from dataclasses import dataclass

from agentrl.episode import Turn

_PART = "overlong"


@dataclass(frozen=True)
class OverlongPenalty:
    """DAPO's: nothing up to `limit - buffer` tokens, then linear down to `-factor` at `limit`."""

    limit: int
    buffer: int
    factor: float

    def charge(self, turn: Turn) -> None:
        """Once, however often a step that refills assigns its advantages."""
        if _PART not in turn.rewards:
            excess = max(0, len(turn.sampled_ids) - (self.limit - self.buffer))
            penalty = 0.0 - self.factor * excess / self.buffer
            turn.rewards = turn.rewards | {_PART: penalty}
            turn.reward += penalty
