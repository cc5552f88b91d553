"""Event loops and threads that users' code cannot keep a run from leaving."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class _DaemonThreads(ThreadPoolExecutor):
    """A job that never returns takes no other's place, and nothing waits for it."""

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="agentrl-job", daemon=True).start()
        return future


def new_loop() -> asyncio.AbstractEventLoop:
    """For users' code, whose `asyncio.to_thread` may hang."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    return loop


class LoopThread:
    """An event loop in a daemon thread, which any other thread or loop can hand work to."""

    def __init__(self, name: str) -> None:
        self._loop = new_loop()
        self._stopped = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Cancelling the future cancels the work."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def stack(self) -> list[tuple[str, int]]:
        """The files and lines that it is in, the innermost last."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        stack = traceback.walk_stack(frame) if frame else ()
        return [(each.f_code.co_filename, line) for each, line in stack][::-1]

    def stop(self) -> None:
        """Cancel what is left, and end the thread. It does not wait."""
        self._loop.call_soon_threadsafe(self._stopped.set)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())
