"""The gateway's HTTP server: on loopback, with an unguessable path for each episode."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache

from aiohttp import web

from agentrl.processes import LOOPBACK
from agentrl.rollout.gateway.api import openai_error
from agentrl.rollout.gateway.message_output import anthropic_error
from agentrl.rollout.gateway.routes import Routes
from agentrl.rollout.gateway.wire import Answerer, RefusalError

_MAX_BODY_BYTES = 2**26  # so that it is the context's limit that refuses a long chat
_BACKLOG = 4096
_ENDINGS = ("max_turns", "context_length_exceeded")  # the metrics count these


class Server:
    """It listens only while an episode is in play, so nobody has to close it."""

    def __init__(self) -> None:
        self._episodes: dict[str, Routes] = {}
        self._runner: web.ServerRunner | None = None
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def serving(self, answerer: Answerer) -> AsyncIterator[str]:
        """The base URL at which `answerer` answers."""
        key = secrets.token_urlsafe(24)
        self._episodes[key] = Routes(answerer)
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
        key, _, route = request.path.removeprefix("/").partition("/")
        # OpenAI's clients expect /v1 in the base URL, and Anthropic's add one.
        route = route.lstrip("/").removeprefix("v1/").lstrip("/").removeprefix("v1/")
        try:
            if (routes := self._episodes.get(key)) is None:
                raise RefusalError("No episode is in play at this URL.", 404)
            body = await _body(request)
            if key not in self._episodes:
                raise RefusalError("The episode at this URL has ended.", 404)
            answer = await routes.answer(request.method, route, body)
        except RefusalError as refusal:
            if refusal.status == 400 and refusal.code not in _ENDINGS:
                _warn_once(str(refusal))
            is_anthropics = route.startswith("messages") or "anthropic-version" in request.headers
            error = anthropic_error(refusal) if is_anthropics else openai_error(refusal)
            headers = {"x-should-retry": "false"}
            return web.json_response(error, status=refusal.status, headers=headers)
        if isinstance(answer, str):
            return web.Response(text=answer, content_type="text/event-stream")
        return web.json_response(answer)


async def _body(request: web.BaseRequest) -> bytes:
    try:
        return await request.clone(client_max_size=_MAX_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise RefusalError(f"A request has at most {_MAX_BODY_BYTES:,} bytes.", 413) from None


@lru_cache(maxsize=64)
def _warn_once(refusal: str) -> None:
    """The agent may swallow the error."""
    logging.getLogger(__name__).warning("The gateway refused a call. %s", refusal)
