"""A gateway function in a worker process, where it plays all episodes on one event loop.

It may run in another Python, so it imports nothing but the standard library.
"""

from __future__ import annotations

import asyncio
import faulthandler
import inspect
import json
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

LONGEST_LINE = 2**30
_BACKLOG = 4096


def plays_through_the_gateway(target: Any) -> bool:
    """An async function, or a class whose instances are one."""
    return inspect.iscoroutinefunction(target.__call__ if inspect.isclass(target) else target)


def own_tasks(function: Any) -> dict[str, list[Any] | None]:
    """By split. None where it brings none."""
    given = {s: function.tasks(s) for s in ("train", "eval")} if hasattr(function, "tasks") else {}
    return {split: None if rows is None else list(rows) for split, rows in given.items()}


class Host:
    """Each connection is an episode: a JSON line in, and one out. Closing it cancels."""

    def __init__(
        self, target: Any, raised: Callable[[BaseException], str], plain: Callable[[Any], Any]
    ) -> None:
        self._target, self._raised, self._plain = target, raised, plain

    def plays(self) -> bool:
        return plays_through_the_gateway(self._target)

    def open(self, options: dict[str, Any], address: str, with_tasks: bool) -> dict[str, Any]:
        target = self._target
        self._function: Any = (
            target(**options) if inspect.isclass(target) else partial(target, **options)
        )
        tasks = own_tasks(self._function) if with_tasks else {}
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(address)
        self._socket.listen(_BACKLOG)
        return {"tasks": tasks, "longest_pause": getattr(self._function, "longest_pause", 0)}

    def serve(self, timeout: float) -> None:
        """Until a connection sends `null`."""
        try:
            asyncio.run(self._serve(timeout))
        finally:
            faulthandler.cancel_dump_traceback_later()

    async def _serve(self, timeout: float) -> None:
        self._is_closed = asyncio.Event()
        closed = asyncio.create_task(self._is_closed.wait())
        await asyncio.start_unix_server(
            self._episode, sock=self._socket, limit=LONGEST_LINE, backlog=_BACKLOG
        )
        while not closed.done():
            # If the loop is blocked, even under the GIL, this prints where and ends the process.
            faulthandler.dump_traceback_later(min(timeout, 1e6), exit=True)
            await asyncio.wait([closed], timeout=min(timeout / 10, 1))

    async def _episode(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        arguments = json.loads(await reader.readline() or "[]")
        if arguments is None:
            self._is_closed.set()
        elif arguments:
            playing = asyncio.create_task(self._play(*arguments))
            left = asyncio.create_task(reader.read())
            await asyncio.wait([playing, left], return_when=asyncio.FIRST_COMPLETED)
            if not playing.cancel():
                writer.write(playing.result().encode() + b"\n")
        writer.close()

    async def _play(self, task: dict[str, Any], base_url: str) -> str:
        try:
            return json.dumps({"result": await self._function(task, base_url)}, default=self._plain)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return json.dumps({"error": self._raised(error), "causes": _causes(error)})


def _causes(error: BaseException) -> str:
    """A framework's error may wrap the gateway's refusal, which decides the episode's ending."""
    found = [error]
    for each in found:
        behind = (each.__cause__, *getattr(each, "exceptions", ()))
        found += [cause for cause in behind if cause is not None and cause not in found]
    return "\n".join(map(str, found))
