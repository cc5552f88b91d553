"""The tools of an MCP server, through the official SDK."""

import asyncio
import atexit
import importlib.util
import json
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from agentrl.env.loop_thread import LoopThread
from agentrl.env.tools import Tool, ToolError
from agentrl.errors import InputError, describe

_START_SECONDS = 120  # npx and uvx download first
_SHUTDOWN_SECONDS = 10


class McpServer:
    """A command that serves MCP over stdio, or a URL. Use it from any thread or event loop.

    It connects when first needed, and again after the connection is lost. `env` adds environment
    variables for the command.
    """

    def __init__(
        self, server: str | Sequence[str], *, env: Mapping[str, str] | None = None
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise InputError("McpServer needs the MCP SDK: pip install 'mcp>=2'")
        is_url = isinstance(server, str)
        if not server or (is_url and not str(server).startswith(("http://", "https://"))):
            raise InputError(f"McpServer takes a URL, or a command as a list. Got {server!r}.")
        if is_url and env:
            raise InputError("McpServer's env is for a command, not for a URL.")
        self._server, self._env = server, dict(env or {})
        self._connection: _Connection | None = None
        self._lock = threading.Lock()

    async def tools(self) -> list[Tool]:
        """For a `Toolbox`, beside any tools of your own."""
        with self._lock:
            if self._connection is None or self._connection.ending.done():
                self._connection = _Connection(self._server, self._env)
            connection = self._connection
        return list(await asyncio.shield(asyncio.wrap_future(connection.tools)))

    async def close(self) -> None:
        """End the server's process. Otherwise it ends with this one."""
        if (connection := self._connection) is not None:
            await asyncio.to_thread(connection.close)


class _Connection:
    """The SDK must be entered and left in one task, so a task on a loop of its own holds it."""

    def __init__(self, server: str | Sequence[str], env: dict[str, str]) -> None:
        self.tools: Future[list[Tool]] = Future()
        self.ending: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._thread = LoopThread("agentrl-mcp")
        self._thread.submit(self._hold(server, env))
        atexit.register(self.close)

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError
        from mcp.types import INVALID_PARAMS

        if self.ending.done():
            raise ConnectionError("the connection to the MCP server is closed")
        try:
            work = self._thread.submit(self._client.call_tool(name, arguments))
            return await asyncio.wrap_future(work)
        except MCPError as error:
            if error.code == INVALID_PARAMS:
                raise ToolError(error.message) from None
            if isinstance(error, ConnectionClosedError):
                self.ending.cancel()
            raise

    def close(self) -> None:
        self.ending.cancel()
        wait([self._ended], _SHUTDOWN_SECONDS)

    async def _hold(self, server: str | Sequence[str], env: dict[str, str]) -> None:
        holder, problem = asyncio.current_task(), "it was closed"
        assert holder is not None
        loop = holder.get_loop()
        self.ending.add_done_callback(lambda _: loop.call_soon_threadsafe(holder.cancel))
        try:
            from mcp import Client, StdioServerParameters, stdio_client

            target: Any = server
            if not isinstance(server, str):
                command, *arguments = map(str, server)
                process = StdioServerParameters(command=command, args=arguments, env=env)
                # In a notebook or under a progress bar, sys.stderr is no file for a child to write.
                target = stdio_client(process, errlog=sys.__stderr__ or sys.stderr)
            async with asyncio.timeout(_START_SECONDS) as deadline, Client(target) as self._client:
                self.tools.set_result(await self._list_tools())
                deadline.reschedule(None)
                await asyncio.Event().wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            problem = describe(error)
        finally:
            self.ending.cancel()
            if not self.tools.done():
                self.tools.set_exception(ConnectionError(f"no MCP server answers: {problem}"))
            atexit.unregister(self.close)
            self._ended.set_result(None)
            self._thread.stop()

    async def _list_tools(self) -> list[Tool]:
        page = await self._client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        return [_McpTool(each, self) for each in listed]


class _McpTool(Tool):
    def __init__(self, listed: Any, connection: _Connection) -> None:
        super().__init__(listed.name, listed.description or "", listed.input_schema)
        self._connection = connection

    async def run(self, arguments: dict[str, Any]) -> str:
        result = await self._connection.call(self.name, arguments)
        text = "\n".join(map(_block_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return text


def _block_text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type}, not shown]" if text is None else str(text)
