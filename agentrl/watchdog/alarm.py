"""Breaking off a synchronous call on the main thread, or else ending the process in order."""

import ctypes
import math
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from types import FrameType
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

Frames = list[tuple[str, int]]
"""Files and lines, the innermost last."""

RESCUES: list[Callable[[], object]] = []
"""What to do, without the main thread's help, before a call that cannot be stopped ends us."""

# SIGALRM is left to users' graders, and SIGUSR1 and 2 to job schedulers.
_INTERRUPT, _RESCUE = signal.SIGURG, signal.SIGVTALRM
_DEBUGGERS = ("bdb", "pydevd", "_pydevd")


class Overdue(BaseException):
    """No Exception, so that `except Exception` lets it pass."""

    def __init__(self, frames: Frames) -> None:
        super().__init__("it took too long")
        self.frames = frames


def call_until(deadline: float, function: Callable[[], T]) -> T:
    """Past `deadline` on the monotonic clock, Overdue is raised inside `function`."""
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        return function()
    alarm = _alarm(os.getpid())
    outer = alarm.deadline[0]
    try:
        alarm.deadline[0] = min(deadline, outer)
        return function()
    finally:
        alarm.deadline[0], alarm.strikes = outer, 0


def hurry(seconds: float) -> None:
    """Leave the call under way, if there is one, no more than this."""
    if _alarm.cache_info().currsize and (due := _alarm(os.getpid()).deadline)[0] < math.inf:
        due[0] = min(due[0], time.monotonic() + seconds)


class _Alarm:
    def __init__(self) -> None:
        self.strikes = 0
        signal.signal(_INTERRUPT, self._interrupt)
        # A handler in C, since Python's own wait for native code to return.
        self._in_c = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: self._rescue())
        ctypes.CDLL(None).signal(int(_RESCUE), self._in_c)
        with TemporaryFile() as file:
            file.truncate(8)
            self.deadline = memoryview(mmap.mmap(file.fileno(), 8)).cast("d")
            self.deadline[0] = math.inf
            numbers = map(str, (os.getpid(), file.fileno(), int(_INTERRUPT), int(_RESCUE)))
            self._sentinel = subprocess.Popen(
                [sys.executable, "-I", "-S", Path(__file__).with_name("sentinel.py"), *numbers],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[file.fileno()],
            )

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() < self.deadline[0] or not frame or frame.f_globals is globals():
            return
        stack = [each for each, _ in traceback.walk_stack(frame)]
        if any(each.f_globals.get("__name__", "").startswith(_DEBUGGERS) for each in stack):
            self.deadline[0] = math.inf
            return
        overdue = Overdue([(each.f_code.co_filename, each.f_lineno) for each in reversed(stack)])
        self.strikes += 1
        if self.strikes > 1:  # a bare `except` has swallowed it, so it is raised in there too
            _raise_on_the_next_line(overdue, stack)
        raise overdue

    def _rescue(self) -> NoReturn:
        self.deadline[0], stuck = math.inf, sys._getframe(2)
        try:
            with suppress(OSError):
                message = (
                    f"Error: {stuck.f_code.co_filename}, line {stuck.f_lineno}, is past "
                    "env.timeout and cannot be interrupted. Whole steps are being saved. Resume "
                    "with env.runs_in=process, where such a call fails only its own episode.\n"
                )
                os.write(2, message.encode(errors="replace"))
            for rescue in RESCUES:
                rescue()
        finally:
            os._exit(1)


def _raise_on_the_next_line(overdue: Overdue, stack: list[FrameType]) -> None:
    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            raise overdue  # which also ends the tracing
        return trace

    for frame in stack:
        if frame.f_globals is globals():
            break
        frame.f_trace = trace
    sys.settrace(sys.gettrace() or (lambda *call: None))


@cache
def _alarm(process: int) -> _Alarm:
    """A forked child needs its own."""
    return _Alarm()
