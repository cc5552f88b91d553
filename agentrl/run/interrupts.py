"""Running coroutines for a synchronous caller, so that a signal lets them save first."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import chdir, closing, suppress
from typing import Any, TypeVar

from agentrl.env.loop_thread import new_loop
from agentrl.errors import RunError
from agentrl.tracebacks import raised
from agentrl.watchdog.alarm import hurry
from agentrl.watchdog.calls import GRACE_SECONDS, STOPPING

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class InterruptibleLoop:
    """Until it is closed, a first signal ends in KeyboardInterrupt, and a second acts as usual.

    It runs on the caller's thread, since the watchdog and users' graders need signals.
    """

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=new_loop)
        self._usual: dict[signal.Signals, Any] = {}
        self._task: asyncio.Task[Any] | None = None
        self._signalled = self._cancels = self._owes_interrupt = False
        self._process = os.getpid()

    def run(self, work: Coroutine[Any, Any, T], to_its_end: bool = False) -> T:
        """A signal cancels the work. `to_its_end`, the work returns, and the next call raises."""
        if self._owes_interrupt:
            work.close()
            self._interrupt_if_owed()
        self._signalled, self._cancels = False, not to_its_end
        self._listen()  # again each time: a notebook sets its own handler for each cell
        result = self._run(work)
        if not to_its_end:
            self._interrupt_if_owed()  # it came too late to cancel
        return result

    def close(self, last: Coroutine[Any, Any, None] | None = None) -> None:
        """No first signal cancels `last`."""
        self._cancels = False
        try:
            if last is not None:
                self._run(last)
        finally:
            self._restore(*_SIGNALS)
            STOPPING.set()
            try:
                _outside_any_loop(self._runner.close)
            finally:
                STOPPING.clear()
        self._interrupt_if_owed()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        loop = self._runner.get_loop()
        self._task = task = loop.create_task(work)
        try:
            return _outside_any_loop(lambda: loop.run_until_complete(task))
        except BaseException as error:
            self._owes_interrupt = False
            if isinstance(error, SystemExit):  # status 0 is for a run that has finished
                raise RunError(f"Code in the run {raised(error)}") from error
            if isinstance(error, asyncio.CancelledError):
                raise KeyboardInterrupt from None
            raise
        finally:
            self._task = None
            STOPPING.clear()

    def _interrupt_if_owed(self) -> None:
        if self._owes_interrupt:
            self._owes_interrupt = False
            raise KeyboardInterrupt

    def _listen(self) -> None:
        for number in _SIGNALS if _in_main_thread() else ():
            usual = signal.getsignal(number)
            under_nohup = number is signal.SIGHUP and usual is signal.SIG_IGN
            if usual not in (self._on_signal, None) and not under_nohup:
                other = getattr(usual, "__self__", None)  # another session's may be gone by then
                is_ours = isinstance(other, InterruptibleLoop)
                self._usual[number] = other._usual[number] if other and is_ours else usual
                signal.signal(number, self._on_signal)

    def _restore(self, *numbers: signal.Signals) -> None:
        for number in numbers if _in_main_thread() else ():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, self._usual[number])

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a forked child has nothing to save
            self._restore(*_SIGNALS)
            signal.raise_signal(number)
            return
        if self._signalled and number == signal.SIGHUP:  # the shell and the kernel each send one
            return
        self._signalled = True
        self._restore(signal.SIGINT, signal.SIGTERM)
        if self._task is None:
            raise KeyboardInterrupt
        self._owes_interrupt = True
        if self._cancels:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            STOPPING.set()
            hurry(GRACE_SECONDS)  # an environment may be holding up the loop
        with suppress(OSError, RuntimeError):  # nobody may be reading any more
            print("Stopping. Whole steps are saved as the run closes.", file=sys.stderr)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    with closing(InterruptibleLoop()) as loop:
        return loop.run(work)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _outside_any_loop(job: Callable[[], T]) -> T:
    """A notebook's own loop waits for the cell anyway, so ours may run on its thread."""
    notebooks = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        with chdir(os.curdir):  # whatever an environment's thread does
            return job()
    finally:
        asyncio._set_running_loop(notebooks)
