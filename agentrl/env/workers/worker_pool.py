"""Workers that an environment's instances share, for one function such as a grader."""

import asyncio
import atexit
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from agentrl.env.workers.worker import Worker, WorkerError
from agentrl.watchdog.clocks import clock_stopped


class WorkerPool:
    """Runs one function in `size` worker processes. Use it from any thread or event loop.

    `function` is `module:function` or `file.py:function`, and its arguments and result must be JSON
    data. `python` names another Python to run it in.

    A call that takes over `timeout` seconds raises TimeoutError, and its worker is replaced. Time
    in the queue does not count. If the function raises, the call raises WorkerError.
    """

    def __init__(
        self, function: str, *, size: int = 2, timeout: float = 60, python: str | None = None
    ) -> None:
        self._function, self._timeout = function, timeout
        self._workers = [Worker(function, python) for _ in range(size)]
        self._unclaimed = list(self._workers)
        self._own = threading.local()
        self._handover = threading.Lock()
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="agentrl-worker")
        atexit.register(self.close)

    async def call(self, *arguments: Any) -> Any:
        """Call the function in a worker, and return its result."""
        busy: list[Worker] = []
        try:
            # A pool has its own deadline, and waiting for other episodes is not this one's time.
            with clock_stopped():
                return await asyncio.wrap_future(self._threads.submit(self._run, arguments, busy))
        finally:
            with self._handover:
                for worker in busy:  # the caller has left, and the exit must not wait for its call
                    worker.interrupt()

    def call_blocking(self, *arguments: Any) -> Any:
        """The same as `call`, for code that is not async."""
        return self._threads.submit(self._run, arguments, []).result()

    def close(self) -> None:
        """End the workers. This also happens when the program exits."""
        atexit.unregister(self.close)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, arguments: tuple[Any, ...], busy: list[Worker]) -> Any:
        if not hasattr(self._own, "worker"):
            self._own.worker = self._unclaimed.pop()
        try:
            self._own.worker.start()
            busy.append(self._own.worker)
            return self._own.worker.request("call", arguments, self._timeout)
        except WorkerError as error:
            raise WorkerError(f"{self._function} {error}") from None
        finally:
            with self._handover:
                busy.clear()
