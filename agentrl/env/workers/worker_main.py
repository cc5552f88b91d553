"""A worker process: a JSON line in, a JSON line out.

It may run in another Python, so it imports nothing but the standard library.
"""

from __future__ import annotations

import asyncio
import ctypes
import dataclasses
import importlib
import inspect
import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

_PR_SET_PDEATHSIG = 1
_HERE = Path(__file__).parent

# By path, since this Python may not have the package.
raised = runpy.run_path(str(_HERE.parents[1] / "tracebacks.py"))["raised"]
invoke = runpy.run_path(str(_HERE.parent / "dispatch.py"))["invoke"]


class _Action(str):
    """Has the attributes of agentrl.Action."""


class _Server:
    """Holds one function or class, and one instance of the class at a time."""

    def __init__(self) -> None:
        self._target: Any = None
        self._env: Any = None
        self._host: Any = None
        self._loop = asyncio.new_event_loop()

    def handle(self, method: str, argument: Any, timeout: float) -> Any:
        os.environ["AGENTRL_CALL_DUE"] = str(time.monotonic() + timeout)  # for a Toolbox
        if method == "load":
            sys.path += argument["path"]
            self._target, self._home = _load(argument["target"]), Path.cwd()
            return None
        if method == "options":
            parameters = inspect.signature(self._target).parameters.values()
            return (
                None
                if any(p.kind is p.VAR_KEYWORD for p in parameters)
                else [p.name for p in parameters]
            )
        if method == "host":  # of a gateway function
            if self._host is None:
                names = runpy.run_path(str(_HERE / "function_host.py"))
                self._host = names["Host"](self._target, raised, _plain)
            return getattr(self._host, argument[0])(*argument[1:])
        if method == "__init__":
            os.chdir(self._home)  # wherever the last episode went
            self._env = None  # if building fails, the last episode's must not be closed again
            self._env = self._target(**argument)
            return None
        if method == "step":
            calls = tuple(SimpleNamespace(**call) for call in argument["tool_calls"])
            fields, argument = argument, _Action(argument.pop("text"))
            vars(argument).update(fields, tool_calls=calls)
        result = (
            self._target(*argument) if method == "call" else invoke(self._env, method, argument)
        )
        if inspect.isawaitable(result):
            result = self._loop.run_until_complete(result)
        if method == "demonstrate":
            return {"text": result, "tool_calls": getattr(result, "tool_calls", ())}
        return result


def _load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source.endswith(".py"):
        return getattr(importlib.import_module(source), name)
    path = Path(source).expanduser().resolve(strict=True)
    sys.path.append(str(path.parent))
    # As part of a package, so that it can import its neighbours either way.
    sys.modules["_hosted"] = package = ModuleType("_hosted")
    package.__path__ = [str(path.parent)]
    return getattr(importlib.import_module(f"_hosted.{path.stem}"), name)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot leave a worker process: return JSON data")


def _die_with_the_parent() -> None:
    """Even in the middle of a computation. A watcher then ends what the hosted code started."""
    prctl, worker = ctypes.CDLL(None).prctl, os.getpid()
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getpgrp() != worker or os.fork():
        return
    os.closerange(0, 3)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() == worker:
        signal.sigwait([signal.SIGTERM])
    os.killpg(worker, signal.SIGKILL)


def _serve() -> None:
    if sys.platform == "linux":
        _die_with_the_parent()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What the hosted code reads or prints must not touch the protocol.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    server = _Server()
    for line in requests:
        try:
            reply = json.dumps({"result": server.handle(*json.loads(line))}, default=_plain)
        except BaseException as error:
            reply = json.dumps({"error": raised(error)})
        replies.write(reply.encode() + b"\n")
        replies.flush()


if __name__ == "__main__":
    # This file's neighbours must not shadow the hosted code's modules.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    _serve()
