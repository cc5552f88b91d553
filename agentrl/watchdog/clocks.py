"""A call's own time, which leaves out what other calls block the event loop for."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from agentrl.watchdog.alarm import call_until

T = TypeVar("T")


@dataclass
class WorkingFolder:
    """Where users' code has changed to. It is there again in its next call, and nobody else is."""

    path: str | None = None


class _Thread(threading.local):
    blocked_seconds = 0.0
    is_in_a_call = False


_thread = _Thread()


class Clock:
    def __init__(self, folder: WorkingFolder | None) -> None:
        self._folder = folder or WorkingFolder()
        self._start = time.monotonic() - _thread.blocked_seconds
        self._stops, self._stopped_at = 0, 0.0

    @property
    def seconds(self) -> float:
        if self._stops:
            return self._stopped_at
        return time.monotonic() - _thread.blocked_seconds - self._start

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self._stopped_at = self.seconds
        self._stops += 1
        try:
            yield
        finally:
            self._stops -= 1
            if not self._stops:
                self._start += self.seconds - self._stopped_at

    def run(self, function: Callable[[], T], seconds: float) -> T:
        """A synchronous stretch of its call, which is broken off after `seconds`."""
        started = time.monotonic()
        if _thread.is_in_a_call:
            return call_until(started + seconds, function)
        # Threads share the working folder, so they cannot each have one.
        home = _cwd() if threading.current_thread() is threading.main_thread() else None
        try:
            _thread.is_in_a_call = True
            if home and self._folder.path:
                with suppress(OSError):  # it may have deleted it
                    os.chdir(self._folder.path)
            return call_until(started + seconds, function)
        finally:
            _thread.is_in_a_call = False
            if home:
                self._folder.path = None if (now := _cwd()) == home else now
                if now != home:
                    os.chdir(home)
            _thread.blocked_seconds += (spent := time.monotonic() - started)
            self._start -= spent


class Deadline:
    """One inside another goes by the same clock."""

    def __init__(self, seconds: float, folder: WorkingFolder | None = None) -> None:
        outer = current_deadline()
        self.clock: Clock = outer.clock if outer else Clock(folder)
        self.seconds, self._due = seconds, self.clock.seconds + seconds
        self.thread = threading.get_ident()
        self.has_passed = self.has_ended = False

    @property
    def left(self) -> float:
        return self._due - self.clock.seconds


DEADLINE: ContextVar[Deadline | None] = ContextVar("deadline", default=None)
"""Tasks that a call starts inherit it, and may outlive it."""


def current_deadline() -> Deadline | None:
    found = DEADLINE.get()
    return (
        found if found and not found.has_ended and found.thread == threading.get_ident() else None
    )


def seconds_left() -> float:
    """Of the environment's call that this is part of."""
    if deadline := current_deadline():
        return deadline.left
    return float(os.environ.get("AGENTRL_CALL_DUE", math.inf)) - time.monotonic()  # in a worker


@contextmanager
def clock_stopped() -> Iterator[None]:
    if (deadline := current_deadline()) is None:
        yield
        return
    with deadline.clock.stopped():
        yield


def _cwd() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109 (this is on each call's path)
    except OSError:
        return None
