"""Stopping a run whose episodes keep failing, since it trains on a biased remainder."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from agentrl.config.playing import RolloutConfig
from agentrl.episode import Episode
from agentrl.errors import RunError
from agentrl.metrics.statistics import failure_causes

_STEPS = 3


class FailureWatch:
    def __init__(self, limits: RolloutConfig) -> None:
        self._limit = limits.max_failed_share
        self._streaks = Counter[str | None]()

    def check(self, step: int, episodes: Sequence[Episode]) -> None:
        """Each member of a mix counts alone, or the others would hide it."""
        by_member = defaultdict(list)
        for episode in episodes:
            by_member[episode.member].append(episode)
        for member, own in by_member.items():
            failed = sum(episode.failed for episode in own)
            is_over = failed > self._limit * len(own)
            self._streaks[member] = self._streaks[member] + 1 if is_over else 0
            if self._streaks[member] >= _STEPS:
                of = "" if member is None else f" of mix.{member}"
                raise RunError(
                    f"More than {self._limit:.0%} of the episodes{of} failed in {_STEPS} steps in "
                    f"a row, and the rest are no fair sample. In step {step}, {failed} of "
                    f"{len(own)}:\n{failure_causes(own)}\nMend the cause, and run the same command "
                    "again. If it has nothing to do with the replies, raise "
                    "rollout.max_failed_share."
                )
