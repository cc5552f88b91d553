"""The run's end of a gateway function that plays in a process of its own."""

import asyncio
import json
import math
import shutil
import socket
import tempfile
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentrl.config.playing import EnvConfig
from agentrl.env.registry import env_target
from agentrl.env.workers.function_host import LONGEST_LINE
from agentrl.env.workers.worker import Worker, WorkerError


class HostedError(WorkerError):
    """Its message says what the function did, as in "raised KeyError: 'x'"."""


class FunctionProcess:
    """One process for all episodes. If it ends, the next episode starts another."""

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._life = _Life(config, with_tasks=True)
        self._end = weakref.finalize(self, self._life.end)

    async def opened(self) -> dict[str, Any]:
        """Its own `tasks` and `longest_pause`, once it is built. Raises WorkerError."""
        return await asyncio.wrap_future(self._life.opened)

    async def __call__(self, task: dict[str, Any], base_url: str) -> object:
        if self._life.is_over:
            self.close()
            self._life = _Life(self._config, with_tasks=False)
            self._end = weakref.finalize(self, self._life.end)
        life, line = self._life, b""
        await self.opened()
        with suppress(ConnectionError):
            reader, writer = await asyncio.open_unix_connection(life.address, limit=LONGEST_LINE)
            try:
                writer.write(json.dumps([task, base_url]).encode() + b"\n")
                line = await reader.readline()
            finally:
                writer.close()
        if not line.endswith(b"\n"):
            life.is_over = True
            raise HostedError("lost its process, which crashed or was blocked for env.timeout")
        if "error" in (reply := json.loads(line)):
            raise HostedError(reply["error"]) from RuntimeError(reply["causes"])
        return reply["result"]

    def close(self) -> None:
        self._end()


class _Life:
    """A process, with the thread that starts it and waits for its end."""

    def __init__(self, config: EnvConfig, with_tasks: bool) -> None:
        target, options = env_target(config)
        self._worker, self._timeout = Worker(target, config.python), config.timeout
        self._folder = tempfile.mkdtemp(prefix="agentrl-")  # which only this user can enter
        self.address = str(Path(self._folder, "episodes"))
        self.is_over = False
        self.opened = Future[dict[str, Any]]()
        self.opened.set_running_or_notify_cancel()  # so that no one episode can cancel it
        self._thread = threading.Thread(
            target=self._host, args=(options, with_tasks), name="agentrl-function", daemon=True
        )
        self._thread.start()

    def end(self) -> None:
        """It gets `env.timeout` to exit as a program does, so that its `atexit` handlers run."""
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.address)
            connection.sendall(b"null\n")
            self._thread.join(min(self._timeout, threading.TIMEOUT_MAX))
        self._worker.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _host(self, options: dict[str, Any], with_tasks: bool) -> None:
        worker = self._worker
        try:
            worker.start()
            opening = ["open", options, self.address, with_tasks]
            self.opened.set_result(worker.request("host", opening, math.inf))  # it may download
            worker.request("host", ["serve", self._timeout], math.inf)
            worker.wait_for_exit()
        except Exception as error:
            if not self.opened.done():
                self.opened.set_exception(error)
        finally:
            self.is_over = True
            worker.kill()
