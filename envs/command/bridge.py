"""The one way out of a sandbox: an HTTP server on a Unix socket, in a folder that it is shown."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path

from aiohttp import web

from ..sandbox.bubblewrap import NOBODY

_MOST_CONNECTIONS = 64  # each is one of the run's open files


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


@asynccontextmanager
async def bridge(
    handle: Callable[[web.BaseRequest], Awaitable[web.Response]],
) -> AsyncIterator[Path]:
    """The socket, alone in a folder that no other user can open."""
    server = web.Server(handle, handler_cancellation=True, access_log=None)
    with tempfile.TemporaryDirectory(prefix="agentrl-") as folder:
        path = Path(folder, "socket").resolve()
        listener = await asyncio.get_running_loop().create_unix_server(
            lambda: server() if len(server.connections) < _MOST_CONNECTIONS else _HangUp(), path
        )
        try:
            with closing(listener):
                if os.geteuid() == 0:
                    for each in (path, path.parent):
                        os.chown(each, NOBODY, NOBODY)
                yield path
        finally:
            server.pre_shutdown()
            await server.shutdown(timeout=0.1)
