"""A gateway function turned inside out, so that `check-env` and `play` can step through it.

Each of its calls to the gateway is an observation, and the action is the reply to that call.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agentrl.config.playing import EnvConfig, RolloutConfig
from agentrl.engines.protocol import Completion
from agentrl.env.pools import EnvHandle
from agentrl.env.tasks.source import Task
from agentrl.env.workers.worker import WorkerError
from agentrl.episode import Action, Ending, Episode, EpisodeError, Message
from agentrl.rollout.conversations import Move
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.formats.reply_format import Reply
from agentrl.rollout.gateway.calls import Calls
from agentrl.rollout.gateway.runner import BlockedError, FunctionRunner
from agentrl.rollout.gateway.sampled_calls import as_returned
from agentrl.rollout.gateway.server import Server
from agentrl.rollout.gateway.wire import Answer, ChatRequest
from agentrl.rollout.loop import new_episode
from agentrl.rollout.transcript import Context, shared_length
from agentrl.run.setup.gateway_agents import GatewayAgent


class FunctionPool:
    def __init__(self, config: EnvConfig, agent: GatewayAgent, limits: RolloutConfig) -> None:
        self._runner, self._limits = FunctionRunner(config, agent.function, Server()), limits
        self._agent = agent

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[EnvHandle]:
        handle = _FunctionHandle(self._runner, self._limits)
        try:
            yield handle
        finally:
            await handle.stop()

    def close(self) -> None:
        self._agent.close()


class _HeldCalls(Calls):
    """Each waits in `held` for its reply. None in place of one refuses it as too long."""

    def __init__(self, episode: Episode, limits: RolloutConfig) -> None:
        super().__init__(episode, limits)
        self.held = asyncio.Queue[tuple[ChatRequest, asyncio.Queue[Action | None]] | None]()

    async def _answer(self, request: ChatRequest, number: int) -> Answer:
        move = await self._replied(self._hold(request))
        self._answered[number] = [], move
        action = as_returned(move, request, number)
        return Answer(self._ids[number], action, "", 1, 1, 0)

    def _count(self, request: ChatRequest) -> int:
        return 1  # as in an answer's usage: there is no tokenizer here

    async def _hold(self, request: ChatRequest) -> Move:
        replies = asyncio.Queue[Action | None]()
        self.held.put_nowait((request, replies))
        if (action := await replies.get()) is None:
            raise ContextFullError("the episode has no room left")
        reply = Reply(action.reply, str(action))
        return Move(Context([], 0), Completion([], [], "stop", []), reply, action)


class _FunctionHandle:
    def __init__(self, runner: FunctionRunner, limits: RolloutConfig) -> None:
        self._runner, self._limits = runner, limits
        self._playing: asyncio.Task[None] | None = None
        self._replies = asyncio.Queue[Action | None]()
        self._history: list[Message] = []

    async def call(self, method: str, argument: Any) -> Any:
        if method == "demonstrate":
            raise WorkerError("raised NotImplementedError: a function has no teacher")
        if method == "reset":
            return await self._reset(argument["seed"], argument["options"])
        if method == "step":
            self._replies.put_nowait(argument)
            if (request := await self._next_call()) is not None:
                return self._news(request), 0.0, False, False, self._about_calls()
            episode = self._episode
            return "", episode.reward, not episode.unsettled, False, self._about_the_end()
        if method == "on_cut" and not self._episode.unsettled:
            self._replies.put_nowait(None)
            while await self._next_call() is not None:
                self._replies.put_nowait(None)
            if not self._episode.unsettled:
                return self._episode.reward, self._about_the_end()
        return None

    async def stop(self) -> None:
        if self._playing is not None:
            self._playing.cancel()
            await asyncio.gather(self._playing, return_exceptions=True)

    async def _reset(self, seed: int, options: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        config = self._runner.env_config
        task = Task(number=0, seed=seed, row=options["task"], split=options["split"])
        self._episode = new_episode(config, task, index=0, step=0)
        self._calls = calls = _HeldCalls(self._episode, self._limits)
        playing = self._runner.play(self._episode, task, calls, config.runs_in == "thread")
        self._playing = asyncio.create_task(playing)
        self._playing.add_done_callback(lambda _: calls.held.put_nowait(None))
        request = await self._next_call()
        assert request is not None  # an episode without a call has failed
        return self._news(request), {"tools": request.tools}

    async def _next_call(self) -> ChatRequest | None:
        """None once the function has ended."""
        assert self._playing is not None
        if not self._playing.done() and (held := await self._calls.held.get()) is not None:
            request, self._replies = held
            return request
        try:
            await self._playing
        except BlockedError:
            problem = "The function blocks the event loop. Set env.runs_in=thread."
            raise EpisodeError(Ending.AGENT_ERROR, problem) from None
        return None

    def _news(self, request: ChatRequest) -> list[Message]:
        """Its messages, without those that the call before had and the reply to that."""
        before, self._history = (
            self._history,
            [
                Message(sent.role.replace("developer", "system"), sent.content, sent.tool_call_id)
                for sent in request.messages
            ],
        )
        new = self._history[min(shared_length(self._history, before), len(self._history) - 1) :]
        return new[bool(before) and new[0].role == "assistant" :]

    def _about_calls(self) -> dict[str, Any]:
        return {"overlapped": self._calls.overlapped}

    def _about_the_end(self) -> dict[str, Any]:
        episode = self._episode
        parts = episode.turns[-1].rewards
        return self._about_calls() | {"success": episode.success, "rewards": parts}
