"""Processes that are killed when a call overruns, for code that cannot be trusted to return."""

import json
import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentrl.textfiles import plain_number

_MAIN = Path(__file__).with_name("worker_main.py")
_START_SECONDS = 300
_LONGEST_WAIT = 86400  # the system call takes 32 bits of milliseconds


class WorkerError(RuntimeError):
    """The code in a worker raised, or its process died."""


class Worker:
    """One process, started when it is first needed and again after it is killed. Calls block."""

    def __init__(self, target: str, python: str | None) -> None:
        self._target, self._python = target, python
        self._process: subprocess.Popen[bytes] | None = None
        self._retired = False

    @property
    def running(self) -> bool:
        if self._process is not None and self._process.poll() is not None:
            self._discard()
        return self._process is not None

    def start(self) -> None:
        """On Linux the process ends with the calling thread, so call from one that lasts."""
        if self.running:
            return
        try:
            self._process = subprocess.Popen(
                [Path(self._python or sys.executable).expanduser(), _MAIN],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # Or the order of a set could give a group's episodes different tasks.
                env={"PYTHONHASHSEED": "0", **os.environ},
                start_new_session=True,  # so that its children die with it, and Ctrl-C spares it
            )
        except OSError as error:
            raise WorkerError(f"could not start {self._python}: {error.strerror}") from error
        if self._retired:
            self.kill()
        path = [] if self._python else sys.path
        try:
            self.request("load", {"target": self._target, "path": path}, _START_SECONDS)
        except WorkerError:
            self._discard()
            raise

    def request(self, method: str, argument: Any, timeout: float) -> Any:
        """Raises TimeoutError, having killed the process, or WorkerError."""
        process = self._process
        if process is None or process.stdin is None:
            raise WorkerError("lost its process")
        message = json.dumps([method, argument, timeout], default=plain_number).encode() + b"\n"
        try:
            process.stdin.write(message)
            process.stdin.flush()
            reply = json.loads(_read_line(process, timeout))
        except TimeoutError:
            self._discard()
            raise
        except (BrokenPipeError, EOFError):
            self._discard()
            raise WorkerError(f"lost its process (exit status {process.returncode})") from None
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["result"]

    def wait_for_exit(self) -> None:
        """Tell it that no request follows, so that it ends as a program does."""
        if (process := self._process) is not None and process.stdin is not None:
            process.stdin.close()
            process.wait()
            self._discard()

    def kill(self) -> None:
        """For good, from any thread. A call under way raises WorkerError."""
        self._retired = True
        self.interrupt()

    def interrupt(self) -> None:
        process = self._process
        if process is not None and process.returncode is None:
            _kill(process)

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            _kill(process)  # even if it is dead, for its children
            with suppress(BrokenPipeError), process:  # closes the pipes
                pass


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _read_line(process: subprocess.Popen[bytes], timeout: float) -> bytes:
    assert process.stdout is not None
    deadline, line = time.monotonic() + timeout, bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not line.endswith(b"\n"):
            while not selector.select(min(deadline - time.monotonic(), _LONGEST_WAIT)):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"no answer in {timeout:g} s")
            if not (chunk := os.read(process.stdout.fileno(), 2**20)):
                raise EOFError
            line += chunk
    return bytes(line)
