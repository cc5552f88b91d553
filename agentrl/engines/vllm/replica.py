"""One server, the requests under way at it, and whether it may be given more."""

import asyncio
import time

import aiohttp

from agentrl.config.engine import EngineConfig
from agentrl.engines.protocol import Request
from agentrl.engines.vllm.client import Client, Stretch
from agentrl.engines.vllm.server import Server
from agentrl.errors import InputError, RunError

_POLL_SECONDS = 0.25
_WATCH_SECONDS = 2


class Replica:
    def __init__(
        self, server: Server, session: aiohttp.ClientSession, config: EngineConfig, seeded: bool
    ) -> None:
        self.server, self._session, self._config, self._seeded = server, session, config, seeded
        self.client = Client(session, "", config.timeout)
        self.is_up = False
        self.serving: tuple[int, str] | None = None
        """The version that it was checked to have, and that version's cache key."""
        self.asleep = False
        self.channel: str | None = None
        self.last_probe: tuple[list[float], list[float]] | None = None
        """Its own log-probs, and the trainer's."""
        self.load = self.groups = 0
        self._worked_at = 0.0
        """When it last showed progress, or was last given work after having none."""
        self._tokens: float | None = None
        self.room = asyncio.Semaphore(config.max_requests)
        self._under_way: set[asyncio.Task[Stretch]] = set()
        self._given_up = asyncio.Event()

    async def start(self, max_context: int) -> None:
        url, seconds = await asyncio.to_thread(self.server.start), self._config.start_timeout
        self.client = Client(self._session, url, self._config.timeout, self.server.key)
        deadline = time.monotonic() + seconds
        while not await self.client.is_healthy():
            if death := await asyncio.to_thread(self.server.death):
                raise RunError(f"vLLM ended while it was starting. {death}")
            if time.monotonic() > deadline:
                raise RunError(
                    f"vLLM at {url} did not answer within engine.start_timeout ({seconds:g} s)."
                )
            await asyncio.sleep(_POLL_SECONDS)
        if (window := await self.client.window()) < max_context:
            raise InputError(f"rollout.max_context is past the {window} tokens of vLLM at {url}.")
        self._given_up.clear()
        self.is_up, self.asleep, self.channel, self.last_probe = True, False, None, None

    async def until_lost(self) -> None:
        while self.is_up:
            try:
                await asyncio.wait_for(self._given_up.wait(), _WATCH_SECONDS)
            except TimeoutError:
                await self.check()
                if await self._is_stuck():  # whatever its /health says
                    self.give_up()

    async def _is_stuck(self) -> bool:
        """A reply may take any time, so long as the server computes tokens meanwhile."""
        if self._silent_seconds > _WATCH_SECONDS:
            tokens = await self.client.tokens_computed()
            if tokens not in (None, self._tokens):
                self._tokens, self._worked_at = tokens, time.monotonic()
        return self._silent_seconds > max(self._config.timeout, _WATCH_SECONDS)

    @property
    def _silent_seconds(self) -> float:
        return time.monotonic() - self._worked_at if self._under_way and self.serving else 0

    async def check(self) -> None:
        client = self.client
        # Twice, since a kept connection may have just been closed at the other end.
        if not (await client.is_healthy() or await client.is_healthy()) and client is self.client:
            self.give_up()

    def give_up(self) -> None:
        self.is_up, self.serving = False, None
        self._given_up.set()
        for request in self._under_way:
            request.cancel()

    async def sample(self, request: Request, salt: str) -> Stretch | None:
        """None if it was withdrawn, and should be sent again."""
        sent = asyncio.create_task(self.client.sample(request, salt, self._seeded))
        if not self._under_way:
            self._worked_at = time.monotonic()
        self._under_way.add(sent)
        try:
            await asyncio.wait([sent])
        finally:
            sent.cancel()
            self._under_way.discard(sent)
        if sent.cancelled():
            return None
        if sent.exception() is None:
            self._worked_at = time.monotonic()
        return sent.result()

    async def pause(self) -> None:
        """Requests under way come back with the tokens that they have."""
        self.serving = None
        deadline, held = time.monotonic() + self._config.timeout, self._under_way
        # An answer may be on its way, with its tokens. Or the request arrived after the pause, and
        # would run on the new weights under the old name. Another pause ends only the second kind.
        while True:
            await self.client.control("/pause", mode="abort")
            if held:
                _, held = await asyncio.wait(held, timeout=_POLL_SECONDS)
            if not held or time.monotonic() > deadline:
                break
        for request in held:
            request.cancel()
