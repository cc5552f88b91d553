"""Passing an agent's calls on to its own episode's URL, and telling when it has to stop."""

import asyncio
import json
import re
from contextlib import suppress

from aiohttp import ClientConnectorError, ClientError, ClientSession, web

# No dots or escapes, which could leave the URL. Some clients add a /v1 of their own.
_ROUTE = re.compile(r"(?:/v1)+((/[\w-]+)+)", re.ASCII)
_SENT_ON = {"authorization", "content-type", "anthropic-version"}
_NOT_PASSED_ON = {"host", "connection", "transfer-encoding"}
_OUT_OF_TURNS = b"rollout.max_turns"
_MAX_BODY_BYTES = 2**26  # as at the gateway


class Relay:
    def __init__(self, base_url: str, client: ClientSession) -> None:
        self.answered = 0
        self.is_out_of_turns = False
        self.fault: Exception | None = None
        """Why the gateway could not be reached, which is none of the model's doing."""
        self._base_url, self._client = base_url, client
        self._calls: set[asyncio.Event] = set()
        self._news = asyncio.Event()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if not (route := _ROUTE.fullmatch(request.rel_url.raw_path)):
            return _error(404, "The gateway is at /v1.")
        try:  # before it counts as a call, or one that is never finished would stop the clock
            sent = await request.clone(client_max_size=_MAX_BODY_BYTES).read()
            fields = json.loads(sent or "{}")
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"A request has at most {_MAX_BODY_BYTES:,} bytes.")
        except (web.RequestPayloadError, ValueError, RecursionError) as error:
            return _error(400, f"The body is not JSON: {error}")
        if isinstance(fields, dict) and fields.get("model") == "untrained":
            # The model's own commands could send it, and so keep its replies out of the loss.
            return _error(400, "Every call from a sandbox is trained. Name another model.")
        self._calls.add(ended := asyncio.Event())
        try:
            async with self._client.request(
                request.method,
                self._base_url + route[1],
                params=request.query,
                headers={k: v for k, v in request.headers.items() if k.lower() in _SENT_ON},
                data=sent or None,
                allow_redirects=False,
            ) as answer:
                body = await answer.read()
            self._note(route[1], answer.status, body)
        except (ClientError, ValueError) as error:
            if isinstance(error, ClientConnectorError):
                self.fault = error
            return _error(502, f"The call did not get through: {type(error).__name__}.")
        finally:
            self._calls.remove(ended)
            ended.set()
        headers = {k: v for k, v in answer.headers.items() if k.lower() not in _NOT_PASSED_ON}
        return web.Response(body=body, status=answer.status, headers=headers)

    async def until_it_must_stop(self, timeout: float) -> None:
        """When it is out of turns, or has gone `timeout` without a call that the model answers.

        A call under way is waited for, so that a slow engine costs no reward.
        """
        while not self.is_out_of_turns:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), timeout)
            if not self._news.is_set():
                for ended in list(self._calls):
                    await ended.wait()
                if not self._news.is_set():
                    return

    def _note(self, route: str, status: int, body: bytes) -> None:
        if status == 400 and _OUT_OF_TURNS in body:  # many agents would try again for minutes
            self.is_out_of_turns = True
            self._news.set()
        elif status == 200 and route in ("/chat/completions", "/responses", "/messages"):
            self.answered += 1
            self._news.set()


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)
