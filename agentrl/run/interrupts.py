"""Running coroutines for a synchronous caller, so that a signal lets them save first."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class InterruptibleLoop:
    """Until it is closed, a first signal ends in KeyboardInterrupt, and a second acts as usual.

    It runs on the caller's thread where it can, since users' graders set signal handlers.
    """

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._usual: dict[signal.Signals, Any] = {}
        self._task: asyncio.Task[Any] | None = None
        self._signalled = self._closing = False

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """A signal cancels the work, and is raised once that has ended."""
        self._signalled = False
        self._listen()  # again each time: a notebook sets its own handler for each cell
        return self._run(work)

    def close(self, last: Coroutine[Any, Any, None] | None = None) -> None:
        """No first signal cancels `last`."""
        self._closing = True
        try:
            if last is not None:
                self._run(last)
        finally:
            self._restore(*_SIGNALS)
            _outside_any_loop(self._runner.close)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        loop, was_signalled = self._runner.get_loop(), self._signalled
        self._task = task = loop.create_task(work)
        try:
            result = _outside_any_loop(lambda: loop.run_until_complete(task))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            self._task = None
        if self._signalled and not was_signalled:  # too late to cancel it
            raise KeyboardInterrupt
        return result

    def _listen(self) -> None:
        for number in _SIGNALS if _in_main_thread() else ():
            usual = signal.getsignal(number)
            under_nohup = number is signal.SIGHUP and usual is signal.SIG_IGN
            if usual not in (self._on_signal, None) and not under_nohup:
                self._usual[number] = signal.signal(number, self._on_signal)

    def _restore(self, *numbers: signal.Signals) -> None:
        for number in numbers if _in_main_thread() else ():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, self._usual[number])

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signalled and number == signal.SIGHUP:  # the shell and the kernel each send one
            return
        self._signalled = True
        self._restore(signal.SIGINT, signal.SIGTERM)
        if self._task is None:
            raise KeyboardInterrupt
        if not self._closing:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        with suppress(OSError, RuntimeError):  # nobody may be reading any more
            print("Stopping. Whole steps are saved first.", file=sys.stderr)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    with closing(InterruptibleLoop()) as loop:
        return loop.run(work)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _outside_any_loop(job: Callable[[], T]) -> T:
    if not _inside_event_loop():
        return job()
    with ThreadPoolExecutor(1) as beside_the_notebook:
        return beside_the_notebook.submit(job).result()


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
