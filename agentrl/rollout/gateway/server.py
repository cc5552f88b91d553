"""The gateway's HTTP server: on loopback, with an unguessable path for each episode."""

import asyncio
import json
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import lru_cache

from aiohttp import web

from agentrl.processes import LOOPBACK
from agentrl.rollout.gateway.wire import Answer, ChatRequest, RefusalError, RequestParser

Completer = Callable[[ChatRequest], Awaitable[Answer]]

_MAX_BODY_BYTES = 2**26  # so that it is the context's limit that refuses a long chat
_BACKLOG = 4096


class Server:
    """It listens only while an episode is in play, so nobody has to close it."""

    def __init__(self) -> None:
        self._episodes: dict[str, tuple[Completer, RequestParser]] = {}
        self._runner: web.ServerRunner | None = None
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def serving(self, complete: Completer) -> AsyncIterator[str]:
        """The base URL at which `complete` answers."""
        key = secrets.token_urlsafe(24)
        self._episodes[key] = complete, RequestParser()
        try:
            async with self._starting:
                self._runner = self._runner or await self._start()
            yield f"http://{LOOPBACK}:{self._runner.addresses[0][1]}/{key}/v1"
        finally:
            del self._episodes[key]
            if not self._episodes and self._runner is not None:
                runner, self._runner = self._runner, None
                await runner.cleanup()

    async def _start(self) -> web.ServerRunner:
        # A call whose client has left is cancelled, and so is no turn.
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, 0, backlog=_BACKLOG).start()
        return runner

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        key, _, route = request.path.removeprefix("/").partition("/v1/")
        try:
            if key not in self._episodes:
                raise RefusalError("No episode is in play at this URL.", 404)
            complete, parser = self._episodes[key]
            if (request.method, route) == ("GET", "models"):
                model = {"id": "policy", "object": "model", "created": 0, "owned_by": "agentrl"}
                return web.json_response({"object": "list", "data": [model]})
            if (request.method, route) != ("POST", "chat/completions"):
                raise RefusalError(f"The gateway serves chat/completions, not {route}.", 404)
            asked = parser.parse(await _body(request))
            answer = await complete(asked)
        except RefusalError as refusal:
            if refusal.status == 400 and refusal.code is None:  # limits are counted as endings
                _warn_once(str(refusal))
            headers = {"x-should-retry": "false"}
            return web.json_response(refusal.body, status=refusal.status, headers=headers)
        if not asked.stream:
            return web.json_response(answer.whole())
        events = [*map(json.dumps, answer.chunks(asked.stream_options.include_usage)), "[DONE]"]
        body = "".join(f"data: {event}\n\n" for event in events)
        return web.Response(text=body, content_type="text/event-stream")


async def _body(request: web.BaseRequest) -> bytes:
    try:
        return await request.clone(client_max_size=_MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise RefusalError(f"A request has at most {_MAX_BODY_BYTES:,} bytes.", 413) from None


@lru_cache(maxsize=64)
def _warn_once(refusal: str) -> None:
    """The agent may swallow the error."""
    logging.getLogger(__name__).warning("The gateway refused a call. %s", refusal)
