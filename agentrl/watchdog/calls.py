"""Calling users' code so that it returns in time, whatever it does."""

import asyncio
import ctypes
import inspect
import types
from collections.abc import Callable, Coroutine, Generator
from threading import Event
from typing import Any, TypeVar

from agentrl.watchdog.alarm import Frames, Overdue
from agentrl.watchdog.clocks import DEADLINE, Deadline, WorkingFolder

T = TypeVar("T")

STOPPING = Event()
"""Set while the episodes, or all that is left on the loop, are being cancelled."""

GRACE_SECONDS = 1.0
"""For a cancelled call to clean up in."""
_LEAST_SECONDS = 0.1


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Raises Overdue."""
    return Deadline(seconds).clock.run(function, seconds)


async def run_within(
    seconds: float, function: Callable[[], Any], folder: WorkingFolder | None = None
) -> Any:
    """Its result, awaited if need be. Raises DeadlineError, or Overdue for an outer deadline."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    while STOPPING.is_set() and not task.cancelling():
        await asyncio.sleep(0.01)
    if loop.get_task_factory() is None:
        loop.set_task_factory(_watched_task)
    deadline = Deadline(seconds, folder)
    call, token = _Call(_called(function), deadline, keeps_time=True), DEADLINE.set(deadline)
    try:
        result = await call.driven()
    except Overdue as overdue:
        if deadline.left > 0 and not STOPPING.is_set():
            raise
        raise DeadlineError(overdue.frames) from None
    except (Exception, asyncio.CancelledError):
        if not deadline.has_passed or task.cancelling() > call.earlier_cancels:
            raise
    finally:
        deadline.has_ended = True
        DEADLINE.reset(token)
    if deadline.has_passed or deadline.left < 0:
        raise DeadlineError(call.frames)
    return result


class DeadlineError(TimeoutError):
    def __init__(self, frames: Frames) -> None:
        super().__init__("it took too long")
        self.frames = frames


async def _called(function: Callable[[], Any]) -> Any:
    result = function()
    return await result if inspect.isawaitable(result) else result


class _Call:
    """Steps a coroutine in its caller's task, so that it can be left behind, and takes no more
    passes of the event loop than an `await`: a run's batches depend on those."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, Any], deadline: Deadline, keeps_time: bool
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._coroutine, self._deadline, self._task = coroutine, deadline, task
        self._keeps_time, self.earlier_cancels = keeps_time, task.cancelling()
        self._timers: list[asyncio.TimerHandle] = []
        self._own_cancels = 0
        self._is_in_grace = self._has_had_grace = False
        self.frames: Frames = []
        """Where it was waiting when its time ran out."""

    @types.coroutine
    def driven(self) -> Generator[Any, None, Any]:
        thrown: BaseException | None = None
        try:
            while True:
                try:
                    awaited = self._step(thrown)
                except StopIteration as stop:
                    return stop.value
                if isinstance(thrown, asyncio.CancelledError) and self._has_had_grace:
                    # Never finalized: it would swallow GeneratorExit too, and spin.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._coroutine))
                    raise thrown
                is_unwanted = self._deadline.has_passed or STOPPING.is_set()
                if thrown and self._task.cancelling() and is_unwanted:
                    self._begin_grace()
                if self._keeps_time and not self._timers:
                    self._check_the_time()
                try:
                    thrown = yield awaited
                except BaseException as error:
                    thrown = error
        finally:
            for timer in self._timers:
                timer.cancel()
            for _ in range(self._own_cancels):
                self._task.uncancel()

    def _step(self, thrown: BaseException | None) -> Any:
        deadline, coroutine = self._deadline, self._coroutine
        seconds = deadline.seconds if deadline.has_ended else max(deadline.left, _LEAST_SECONDS)
        if STOPPING.is_set() and not self._task.cancelling():
            seconds = min(seconds, GRACE_SECONDS)
        return deadline.clock.run(
            lambda: coroutine.send(None) if thrown is None else coroutine.throw(thrown), seconds
        )

    def _check_the_time(self) -> None:
        if (left := self._deadline.left) > 0:
            self._timers = [self._task.get_loop().call_later(left + 0.01, self._check_the_time)]
            return
        waiting: Any = self._coroutine
        while frame := getattr(waiting, "cr_frame", None):
            self.frames.append((frame.f_code.co_filename, frame.f_lineno))
            waiting = waiting.cr_await
        self._deadline.has_passed = True
        self._cancel()
        self._begin_grace()

    def _begin_grace(self) -> None:
        if not self._is_in_grace:
            self._is_in_grace = True
            self._timers.append(self._task.get_loop().call_later(GRACE_SECONDS, self._end_grace))

    def _end_grace(self) -> None:
        # A task whose own `asyncio.timeout` had cancelled it is no longer cancelling, and may live.
        self._is_in_grace = self._has_had_grace = self._keeps_time or self._task.cancelling() > 0
        if self._has_had_grace:
            self._cancel()

    def _cancel(self) -> None:
        self._own_cancels += 1
        self._task.cancel()


def _watched_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    """A task that a call starts is watched as the call is."""
    if (deadline := DEADLINE.get()) is None:
        return asyncio.Task(coroutine, loop=loop, **options)

    async def watched() -> Any:
        try:
            return await _Call(coroutine, deadline, keeps_time=False).driven()
        except SystemExit as exit_:  # asyncio would let it end the whole loop
            error = RuntimeError(f"it called sys.exit({exit_.code!r})")
            raise error.with_traceback(exit_.__traceback__) from None

    task = asyncio.Task(watched(), loop=loop, **options)
    task.add_done_callback(lambda _: _close_if_unstarted(coroutine))
    return task


def _close_if_unstarted(coroutine: Any) -> None:
    if inspect.iscoroutine(coroutine) and inspect.getcoroutinestate(coroutine) == "CORO_CREATED":
        coroutine.close()
