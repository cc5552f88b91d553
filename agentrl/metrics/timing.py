"""Where a run's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from agentrl.store.saved_run import Metrics

_IN_A_STEP = {"waiting": "waiting for episodes", "training": "training", "syncing": "syncing"}


class TimeSpent:
    """Since this process opened the run."""

    def __init__(self) -> None:
        self._totals = defaultdict[str, float](float)
        self._between_steps = dict.fromkeys(["saving", "evaluating"], 0.0)
        self._busy = 0.0
        """The seconds that the training would have taken at an MFU of 1."""

    @contextmanager
    def on(self, pause: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._between_steps[pause] += (seconds := time.monotonic() - started)
            self._totals[pause] += seconds

    def end_step(self, metrics: Metrics) -> Metrics:
        """Returns the pauses since the step before."""
        for name, title in _IN_A_STEP.items():
            self._totals[title] += metrics.get(f"time/{name}") or 0
        self._busy += (metrics.get("trainer/mfu") or 0) * (metrics.get("time/training") or 0)
        pauses, self._between_steps = self._between_steps, dict.fromkeys(self._between_steps, 0.0)
        return {f"time/{name}": seconds for name, seconds in pauses.items()}

    def sentence(self) -> str | None:
        if not self._totals.get("training"):
            return None
        total, ranked = (
            sum(self._totals.values()),
            sorted(self._totals.items(), key=lambda x: -x[1]),
        )
        shares = ", ".join(f"{seconds / total:.0%} {name}" for name, seconds in ranked if seconds)
        mfu = self._busy / self._totals["training"]
        return f"Of {total:.1f} s: {shares}. Training reached an MFU of {mfu:.1%}."
