"""Measuring how long the event loop is held up, and breaking off code that never lets go."""

import asyncio
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Self

_BEAT_SECONDS = 0.005


class OverrunError(Exception):
    """Raised inside the code that holds up the loop."""


class StallWatch:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._longest, self._last = 0.0, _own_time()
        # Only the main thread gets signals, and a test runner's own timer must keep running.
        in_main = threading.current_thread() is threading.main_thread()
        self._has_alarm = in_main and not signal.getitimer(signal.ITIMER_REAL)[0]

    def __enter__(self) -> Self:
        if self._has_alarm:
            self._usual = signal.signal(signal.SIGALRM, self._break_off)
        self._beat()
        return self

    def __exit__(self, *error: object) -> None:
        self._next.cancel()
        if self._has_alarm:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._usual)

    def take(self) -> float:
        """The longest stall, in seconds, since the last call."""
        self._note()
        longest, self._longest = self._longest, 0.0
        return longest

    def _note(self) -> None:
        now = _own_time()
        self._longest, self._last = max(self._longest, now - self._last), now
        if self._has_alarm:
            signal.setitimer(signal.ITIMER_REAL, self._limit + 1)

    def _beat(self) -> None:
        self._note()
        self._next = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)

    def _break_off(self, number: int, frame: FrameType | None) -> None:
        raise OverrunError


def _own_time() -> float:
    """A clock that, on Linux, stands still while this thread waits for a busy machine's cores."""
    try:
        queued_ns = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    except OSError:
        queued_ns = 0
    return time.monotonic() - queued_ns / 1e9
