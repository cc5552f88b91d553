"""Closes a vLLM server to all but the run that started it. It runs in vLLM's own Python."""

import hmac
import importlib
import os
import socket
from typing import Any

KEY_VARIABLE = "AGENTRL_SERVER_KEY"


class Guard:
    """`--middleware agentrl_guard.Guard`. vLLM's own API key leaves the control routes open."""

    def __init__(self, app: Any) -> None:
        self._app, self._wanted = app, f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._wanted):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"This server is a run's own."})
        else:
            await send({"type": "websocket.close"})


def keep_the_store_on_its_address() -> None:
    """torch's store listens on every interface, whatever address its workers meet at."""
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    usual = rendezvous.TCPStore

    def store(*args: Any, **options: Any) -> Any:
        if options.get("is_master"):
            listener = socket.create_server((options["host_name"], options["port"]))
            options |= {"master_listen_fd": listener.detach(), "multi_tenant": False}
        return usual(*args, **options)

    rendezvous.TCPStore = store
