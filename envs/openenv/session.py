"""One session on an OpenEnv server, over its WebSocket protocol."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

import aiohttp

_MAX_MESSAGE = 100 * 2**20  # as in OpenEnv's own client
_CLOSING_SECONDS = 5


class ServerError(RuntimeError):
    """The server is out of reach, or has answered with an error."""

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details = details or {}


class Session:
    def __init__(self, url: str) -> None:
        self._url = url
        self._http = aiohttp.ClientSession()
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def action_schema(self) -> dict[str, Any]:
        try:
            async with self._http.get(f"{self._url}/schema", raise_for_status=True) as response:
                return dict((await response.json())["action"])
        except (aiohttp.ClientError, KeyError) as error:
            raise ServerError(f"no OpenEnv server answers at {self._url}: {error}") from error

    async def reset(self, arguments: dict[str, Any], wait: float) -> dict[str, Any]:
        """A full server is asked again for `wait` seconds, since other episodes will end."""
        due, pause = time.monotonic() + wait, 0.02
        while True:
            await self._connect()
            try:
                return await self.request("reset", arguments)
            except ServerError as error:
                if error.details.get("code") != "CAPACITY_REACHED":
                    raise
                if time.monotonic() >= due:
                    raise ServerError(
                        f"{self._url} had no free session for {wait:g} s. Raise its "
                        f"max_concurrent_envs, or set rollout.concurrency="
                        f"{error.details['max_sessions']}"
                    ) from error
            await self._disconnect()
            await asyncio.sleep(pause := min(2 * pause, 1))

    async def request(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        assert self._socket is not None
        with suppress(ConnectionError):  # the server's last message may say why it left
            await self._socket.send_json({"type": kind, "data": data})
        if (text := await self._received.get()) is None:
            code = self._socket.close_code
            raise ServerError(f"{self._url} closed the connection (WebSocket code {code})")
        reply = json.loads(text)
        if reply["type"] == "error":
            said = reply["data"]
            cause = f"{said['code']}: {said['message']} {said.get('errors', '')}".rstrip()
            raise ServerError(f"{self._url} answered {cause}", said)
        return dict(reply["data"])

    async def close(self) -> None:
        try:
            if self._socket is not None:
                with suppress(ConnectionError):
                    await self._socket.send_json({"type": "close"})
                # The server hangs up once the session is free for the next episode.
                await asyncio.wait([self._reader], timeout=_CLOSING_SECONDS)
                await self._disconnect()
        finally:
            await self._http.close()

    async def _connect(self) -> None:
        try:
            self._socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=_MAX_MESSAGE)
        except aiohttp.ClientError as error:
            raise ServerError(f"no OpenEnv server answers at {self._url}: {error}") from error
        self._received: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(_read(self._socket, self._received))

    async def _disconnect(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            self._reader.cancel()
            await socket.close()


async def _read(socket: aiohttp.ClientWebSocketResponse, into: asyncio.Queue[str | None]) -> None:
    """Only a socket that is being read answers pings, and a reply can take minutes to sample."""
    try:
        with suppress(ConnectionError):
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    into.put_nowait(message.data)
    finally:
        into.put_nowait(None)
