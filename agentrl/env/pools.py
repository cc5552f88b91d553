"""Where an environment's calls run: in the event loop, in a thread, or in a process."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any, Protocol

from agentrl.config.playing import EnvConfig
from agentrl.env.dispatch import invoke
from agentrl.env.registry import EnvFactory, env_target
from agentrl.env.workers.worker import Worker, WorkerError
from agentrl.episode import Action, ToolCall
from agentrl.tracebacks import raised
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import DeadlineError, run_within
from agentrl.watchdog.clocks import WorkingFolder


class EnvHandle(Protocol):
    """The place of one environment instance, for one episode."""

    async def call(self, method: str, argument: Any) -> Any:
        """Raises TimeoutError past the deadline, and WorkerError if the environment raised."""


class EnvPool(Protocol):
    def acquire(self) -> AbstractAsyncContextManager[EnvHandle]: ...

    def close(self) -> None: ...


class Process(Protocol):
    """A `Worker`, here or on another node."""

    @property
    def running(self) -> bool: ...

    def start(self) -> None: ...

    def request(self, method: str, argument: Any, timeout: float) -> Any: ...

    def interrupt(self) -> None:
        """End the process. The next `start` gives a new one."""

    def kill(self) -> None: ...


def make_pool(config: EnvConfig, factory: EnvFactory | None) -> EnvPool:
    """`factory` is None for an environment that only another Python can import."""
    if config.runs_in in ("process", "ray"):  # the latter only to check its options here
        return ProcessPool(config)
    assert factory is not None
    return _ThisProcess(config, factory)


class _ThisProcess:
    def __init__(self, config: EnvConfig, factory: EnvFactory) -> None:
        self._config, self._factory = config, factory

    def acquire(self) -> AbstractAsyncContextManager[EnvHandle]:
        if self._config.runs_in == "thread":
            return _ThreadHandle(self._factory, self._config.timeout)
        return nullcontext(_LoopHandle(self._factory, self._config.timeout))

    def close(self) -> None:
        pass


class _LoopHandle:
    def __init__(self, factory: EnvFactory, timeout: float) -> None:
        self._factory, self._timeout, self._folder = factory, timeout, WorkingFolder()
        self._env: Any = None

    async def call(self, method: str, argument: Any) -> Any:
        def call() -> Any:
            if method != "__init__":
                return invoke(self._env, method, argument)
            self._env = self._factory()
            return None

        try:
            return await run_within(self._timeout, call, self._folder)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error  # the episode is no longer wanted
            if isinstance(error, DeadlineError | Overdue):
                raise DeadlineError(error.frames) from None
            raise WorkerError(raised(error)) from error


class _ThreadHandle:
    """A thread cannot be killed. One that overruns is left behind, as a daemon."""

    def __init__(self, factory: EnvFactory, timeout: float) -> None:
        self._timeout = timeout
        self._inner = _LoopHandle(factory, timeout)
        self._calls: queue.SimpleQueue[tuple[str, Any, Future[Any]] | None] = queue.SimpleQueue()
        self._busy = False

    async def __aenter__(self) -> EnvHandle:
        threading.Thread(target=self._serve, name="agentrl-env", daemon=True).start()
        return self

    async def __aexit__(self, *error: object) -> None:
        self._calls.put(None)

    async def call(self, method: str, argument: Any) -> Any:
        result: Future[Any] = Future()
        self._calls.put((method, argument, result))
        if self._busy:  # stuck in an earlier call: it closes if it ever gets that far
            return None
        self._busy = True
        try:
            return await asyncio.wait_for(asyncio.wrap_future(result), self._timeout)
        finally:
            self._busy = result.running()

    def _serve(self) -> None:
        with asyncio.Runner() as runner:
            for method, argument, result in iter(self._calls.get, None):
                if result.set_running_or_notify_cancel():
                    try:
                        result.set_result(runner.run(self._inner.call(method, argument)))
                    except Exception as error:
                        result.set_exception(error)


class ProcessPool:
    """An episode has a process to itself, so that killing one harms no other."""

    def __init__(
        self, config: EnvConfig, make_worker: Callable[[str, str | None], Process] = Worker
    ) -> None:
        target, options = env_target(config)
        self._handles = [
            _ProcessHandle(make_worker(target, config.python), options, config.timeout)
            for _ in range(config.workers)
        ]
        # Last in, first out: a process starts only when all the started ones are busy.
        self._free: asyncio.LifoQueue[_ProcessHandle] = asyncio.LifoQueue()
        for handle in self._handles:
            self._free.put_nowait(handle)

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[EnvHandle]:
        handle = await self._free.get()
        try:
            yield handle
        finally:
            self._free.put_nowait(handle)

    def close(self) -> None:
        for handle in self._handles:
            handle.close()


class _ProcessHandle:
    def __init__(self, worker: Process, options: dict[str, Any], timeout: float) -> None:
        self._worker, self._options, self._timeout = worker, options, timeout
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="agentrl-env")
        self._strikes, self._has_failed = 0, False

    async def call(self, method: str, argument: Any) -> Any:
        result = self._thread.submit(self._request, method, argument)
        if method == "close" and (task := asyncio.current_task()) and task.cancelling():
            return None  # it follows any call under way, which nobody waits for
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        self._worker.kill()
        self._thread.shutdown(cancel_futures=True)

    def _request(self, method: str, argument: Any) -> Any:
        if method == "__init__":
            self._replace_if_spent()
        if method in ("options", "__init__"):
            self._worker.start()
        if method == "__init__":
            argument = self._options
        elif method == "step":
            calls = [vars(call) for call in argument.tool_calls]
            argument = vars(argument) | {"text": argument, "tool_calls": calls}
        elif method == "close" and not self._worker.running:
            return None
        try:
            result = self._worker.request(method, argument, self._timeout)
        except WorkerError as error:
            self._strikes += 2 if "MemoryError" in str(error) else not self._has_failed
            self._has_failed = True
            raise
        if method == "demonstrate" and isinstance(result["text"], str):
            return Action(result["text"], (ToolCall(**call) for call in result["tool_calls"]))
        return result

    def _replace_if_spent(self) -> None:
        """A process that has leaked its memory, files or threads would fail every episode."""
        self._strikes, self._has_failed = self._strikes * self._has_failed, False
        if self._strikes >= 2:
            self._worker.interrupt()
            self._strikes = 0
