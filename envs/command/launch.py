"""Runs in the sandbox: joins a port there to the relay's socket, and then becomes the agent.

It runs in the sandbox's Python, 3.9 or newer.
"""

import asyncio
import json
import os
import signal
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path


async def pour(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(ConnectionError):
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()


async def forward(listener: socket.socket, path: str) -> None:
    async def join(from_agent: asyncio.StreamReader, to_agent: asyncio.StreamWriter) -> None:
        with closing(to_agent):
            from_relay, to_relay = await asyncio.open_unix_connection(path)
            await asyncio.gather(pour(from_agent, to_relay), pour(from_relay, to_agent))

    await (await asyncio.start_server(join, sock=listener)).serve_forever()


def launch(command: list[str], variables: dict[str, str], port: int, path: str, log: str) -> None:
    with Path(log).open("wb") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    listener = socket.create_server(("127.0.0.1", port))
    if not os.fork():
        if not os.fork():  # twice, or an agent that waits for all its children would never end
            os.setsid()
            asyncio.run(forward(listener, path))
        os._exit(0)
    os.wait()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")


if __name__ == "__main__":
    launch(sys.argv[2:], **json.loads(sys.argv[1]))
