"""Measuring how long the event loop is held up."""

import asyncio
import time
from pathlib import Path
from typing import Self

_BEAT_SECONDS = 0.005


class StallWatch:
    def __init__(self) -> None:
        self._longest, self._last = 0.0, _own_time()

    def __enter__(self) -> Self:
        self._beat()
        return self

    def __exit__(self, *error: object) -> None:
        self._next.cancel()

    def take(self) -> float:
        """The longest stall, in seconds, since the last call."""
        self._note()
        longest, self._longest = self._longest, 0.0
        return longest

    def _note(self) -> None:
        now = _own_time()
        self._longest, self._last = max(self._longest, now - self._last), now

    def _beat(self) -> None:
        self._note()
        self._next = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)


def _own_time() -> float:
    """A clock that, on Linux, stands still while this thread waits for a busy machine's cores."""
    try:
        queued_ns = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    except OSError:
        queued_ns = 0
    return time.monotonic() - queued_ns / 1e9
