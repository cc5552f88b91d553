"""A real MCP server: over stdio, or over HTTP on the listening socket that it is handed."""

import os
import socket
import sys

import uvicorn
from mcp.server import MCPServer

server = MCPServer("letters", log_level="CRITICAL")


@server.tool()
def distinct(text: str) -> int:
    """Count the different characters in a text."""
    return len(set(text))


@server.tool()
def about() -> str:
    """The process id, and a variable."""
    return f"{os.getpid()} {os.environ.get('GREETING')}"


@server.tool()
def crash() -> str:
    """End the server."""
    os._exit(1)


if sys.argv[1:]:
    config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
