"""The tools of an MCP server, through the official SDK."""

import asyncio
import atexit
import importlib.util
import json
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import Any

from agentrl.env.loop_thread import LoopThread
from agentrl.env.tools import Tool, ToolError
from agentrl.errors import InputError, describe
from agentrl.redaction import without_secrets

_START_SECONDS = 120  # npx and uvx download first
_SHUTDOWN_SECONDS = 10


class McpServer:
    """A client for an MCP server. Use it from any thread or event loop.

    `server` is a URL, or a command (as a list) that serves MCP over stdio. `env` adds environment
    variables for the command, and `headers` go with each request to the URL. It connects when first
    needed, and again if the connection is lost.
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise InputError("McpServer needs the MCP SDK: pip install 'mcp>=2'")
        is_url = isinstance(server, str)
        if not server or (is_url and not str(server).startswith(("http://", "https://"))):
            raise InputError(f"McpServer takes a URL, or a command as a list. Got {server!r}.")
        if is_url and env:
            raise InputError("McpServer's env is for a command, not for a URL.")
        if headers and not is_url:
            raise InputError("McpServer's headers are for a URL, not for a command.")
        self._server, self._settings = server, dict(env or headers or {})
        without_secrets(self._settings)  # so that no error or result can show them
        self._connection: _Connection | None = None
        self._lock = threading.Lock()

    async def tools(self) -> list[Tool]:
        """Return the server's tools, to put in a `Toolbox` with any tools of your own."""
        connection, listed = await self._connected()
        return [_McpTool(each, self, connection) for each in listed]

    async def _connected(self) -> tuple["_Connection", list[Any]]:
        with self._lock:
            if self._connection is None or self._connection.ending.done():
                self._connection = _Connection(self._server, self._settings)
            connection = self._connection
        return connection, await asyncio.shield(asyncio.wrap_future(connection.tools))

    async def close(self) -> None:
        """End the server's process. Otherwise it ends when your program does."""
        if (connection := self._connection) is not None:
            await asyncio.to_thread(connection.close)


class _SessionLostError(ConnectionError):
    """The server has forgotten the session, and so has not run the call."""


class _Connection:
    """The SDK must be entered and left in one task, so a task on a loop of its own holds it."""

    def __init__(self, server: str | Sequence[str], settings: dict[str, str]) -> None:
        self.tools: Future[list[Any]] = Future()
        self.ending: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._has_lost_its_session, self._refusal = False, ""
        self._thread = LoopThread("agentrl-mcp")
        self._thread.submit(self._hold(server, settings))
        atexit.register(self.close)

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import MCPError
        from mcp.types import CONNECTION_CLOSED, INVALID_PARAMS

        if self._has_lost_its_session:
            raise _SessionLostError("the MCP server has ended the session")
        if self.ending.done():
            raise ConnectionError("the connection to the MCP server is closed")
        try:
            work = self._thread.submit(self._client.call_tool(name, arguments))
            return await asyncio.wrap_future(work)
        except MCPError as error:
            if self._has_lost_its_session:
                self.ending.cancel()
                raise _SessionLostError("the MCP server has ended the session") from error
            if error.code == INVALID_PARAMS:
                raise ToolError(error.message) from None
            if error.code == CONNECTION_CLOSED:
                self.ending.cancel()
            if self._refusal:
                raise ConnectionError(f"{error}{self._refusal}") from error
            raise

    def close(self) -> None:
        self.ending.cancel()
        wait([self._ended], _SHUTDOWN_SECONDS)

    async def _hold(self, server: str | Sequence[str], settings: dict[str, str]) -> None:
        holder, problem = asyncio.current_task(), "it was closed"
        assert holder is not None
        loop = holder.get_loop()
        self.ending.add_done_callback(lambda _: loop.call_soon_threadsafe(holder.cancel))
        try:
            from mcp import Client

            async with (
                asyncio.timeout(_START_SECONDS) as deadline,
                self._transport(server, settings) as transport,
                Client(transport) as self._client,
            ):
                self.tools.set_result(await self._list_tools())
                deadline.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            problem = describe(error) + self._refusal
        finally:
            self.ending.cancel()
            if not self.tools.done():
                self.tools.set_exception(ConnectionError(f"no MCP server answers: {problem}"))
            atexit.unregister(self.close)
            self._ended.set_result(None)
            self._thread.stop()

    @asynccontextmanager
    async def _transport(
        self, server: str | Sequence[str], settings: dict[str, str]
    ) -> AsyncIterator[Any]:
        import httpx2
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if isinstance(server, str):
            async with httpx2.AsyncClient(
                headers=settings,
                timeout=httpx2.Timeout(30, read=None),  # env.timeout bounds a call
                follow_redirects=True,
                event_hooks={"response": [self._note_status]},
            ) as client:
                yield streamable_http_client(server, http_client=client)
        else:
            command, *arguments = map(str, server)
            process = StdioServerParameters(command=command, args=arguments, env=settings)
            # In a notebook or under a progress bar, sys.stderr is no file for a child to write.
            yield stdio_client(process, errlog=sys.__stderr__ or sys.stderr)

    async def _note_status(self, response: Any) -> None:
        """The SDK hides it."""
        status, request = response.status_code, response.request
        if request.method == "POST":
            self._has_lost_its_session |= status == 404 and "mcp-session-id" in request.headers
            hint = ". Give McpServer headers=" if status in (401, 403) else ""
            self._refusal = f" (HTTP {status}{hint})" if status >= 400 else ""

    async def _list_tools(self) -> list[Any]:
        page, cursors = await self._client.list_tools(), set[str]()
        listed = list(page.tools)
        # An empty cursor is a cursor, but some servers mean the end by it, and start over.
        while page.next_cursor is not None and page.next_cursor not in cursors:
            cursors.add(page.next_cursor)
            page = await self._client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        return list({each.name: each for each in listed}.values())


class _McpTool(Tool):
    def __init__(self, listed: Any, server: McpServer, connection: _Connection) -> None:
        super().__init__(listed.name, listed.description or "", listed.input_schema)
        self._server, self._connection = server, connection

    async def run(self, arguments: dict[str, Any]) -> str:
        try:
            result = await self._connection.call(self.name, arguments)
        except _SessionLostError:
            self._connection, _ = await self._server._connected()
            result = await self._connection.call(self.name, arguments)
        parts, data = list(map(_block_text, result.content)), result.structured_content
        has_text = any(block.type == "text" and block.text for block in result.content)
        if data is not None and not has_text:  # text is meant to say the same
            parts.append(json.dumps(data, ensure_ascii=False))
        text = "\n".join(filter(None, parts))
        if result.is_error:
            raise ToolError(text)
        return text


def _block_text(block: Any) -> str:
    resource = getattr(block, "resource", block)
    if (text := getattr(resource, "text", None)) is not None:
        return str(text)
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
    where = f" {resource.uri}" if hasattr(resource, "uri") else ""
    return f"[{block.type}{where}, not shown]"
