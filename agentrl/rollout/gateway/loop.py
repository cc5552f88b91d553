"""Episodes that the user's own function plays, by calling the gateway."""

import asyncio
import copy
import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from agentrl.config.playing import EnvConfig, EvalConfig, RolloutConfig
from agentrl.env.loop_thread import LoopThread
from agentrl.env.outcomes import ContractError, finite_rewards, step_outcome
from agentrl.env.registry import AgentFunction
from agentrl.env.tasks import Task
from agentrl.env.worker_main import raised, users_place
from agentrl.episode import Ending, Episode, EpisodeError
from agentrl.errors import describe
from agentrl.rollout.agent import AgentFactory
from agentrl.rollout.conversations import OpenConversation
from agentrl.rollout.gateway.calls import Calls
from agentrl.rollout.gateway.chats import Chats
from agentrl.rollout.gateway.server import Server
from agentrl.rollout.judging.judge import Judge
from agentrl.rollout.loop import fail, new_episode
from agentrl.watchdog.calls import run_within

_RESULT_KEYS = {"reward", "success", "metrics"}
_log = logging.getLogger(__name__)


class _BlockedError(Exception):
    pass


@dataclass(frozen=True)
class _Raised:
    message: str
    error: BaseException | None = None


@dataclass(frozen=True)
class GatewayLoop:
    env_config: EnvConfig
    function: AgentFunction
    make_agent: AgentFactory
    """The recipe's agent gives tool calls their form in the model's text."""
    open_conversation: OpenConversation
    limits: RolloutConfig
    judge: Judge | None = None
    on_episode: Callable[[], None] = lambda: None
    evaluation: EvalConfig = field(default_factory=EvalConfig)
    server: Server = field(default_factory=Server)

    async def play(self, task: Task, index: int, step: int) -> Episode:
        try:
            return await self._play(task, index, step, self.env_config.runs_in == "thread")
        except _BlockedError:  # by any one of the episodes, which now shows
            return await self._play(task, index, step, alone=True)

    async def _play(self, task: Task, index: int, step: int, alone: bool) -> Episode:
        episode = new_episode(self.env_config, task, index, step)
        chats = Chats(episode, self.make_agent, self.open_conversation)
        calls = Calls(episode, chats, self.limits, self.evaluation)
        try:
            async with self.server.serving(calls.complete) as base_url:
                try:
                    result = await self._run(task, base_url, calls, alone)
                finally:
                    calls.finish()
            episode.ending = self._settle(episode, calls, result)
            if self.judge is not None:
                await self.judge.add_reward(episode)
        except EpisodeError as error:
            fail(episode, error.ending, str(error))
        except OSError as error:  # such as running out of sockets
            fail(episode, Ending.ENGINE_ERROR, f"The gateway: {describe(error)}")
        self.on_episode()
        return episode

    async def _run(self, task: Task, base_url: str, calls: Calls, alone: bool) -> object:
        """Off this loop, which must go on answering even if the function uses a blocking client."""
        config = self.env_config
        thread = LoopThread("agentrl-agent") if alone else _shared_thread()
        row = {"seed": task.seed} if task.row is None else copy.deepcopy(task.row)
        work: Future[object] = thread.submit(self._guarded(row, base_url))
        result = asyncio.wrap_future(work)
        try:
            while not result.done():
                if (left := config.timeout - calls.idle_seconds) <= 0:
                    if not alone and await _is_blocked(thread):
                        raise _BlockedError
                    raise EpisodeError(
                        Ending.ENV_TIMEOUT,
                        f"{config.id} made no call for env.timeout ({config.timeout:g} s)"
                        f"{users_place(thread.stack()) if alone else ''}",
                    )
                await asyncio.wait([result], timeout=left)
            return _Raised("was cancelled") if result.cancelled() else result.result()
        finally:
            work.cancel()
            if alone:
                thread.stop()

    async def _guarded(self, row: dict[str, Any], base_url: str) -> object:
        try:
            options = copy.deepcopy(self.env_config.options)
            return await run_within(math.inf, lambda: self.function(row, base_url, **options))
        except (Exception, SystemExit) as error:
            return _Raised(raised(error), error)

    def _settle(self, episode: Episode, calls: Calls, result: object) -> Ending:
        name = self.env_config.id
        if calls.failure is not None:  # even if the function made light of it
            raise calls.failure
        if not episode.turns and Ending.CONTEXT_FULL in calls.refusals.values():
            raise EpisodeError(Ending.PROMPT_TOO_LONG, "The first call fills rollout.max_context")
        if isinstance(result, _Raised):
            limit = _limit_behind(result.error, calls.refusals)
            if limit is None or not episode.turns:
                raise EpisodeError(Ending.AGENT_ERROR, f"{name} {result.message}")
            episode.unsettled = True  # the refusal stopped it, before it had earned anything
            return limit
        if not episode.turns:
            problem = f"{name} made no call to its base URL that could be answered"
            raise EpisodeError(Ending.AGENT_ERROR, problem)
        try:
            _pay(episode, calls, result)
        except ContractError as error:
            raise EpisodeError(Ending.AGENT_ERROR, f"{name}: {error}") from error
        return Ending.TERMINATED  # its reward is final, whatever it was refused on the way


def _limit_behind(error: BaseException | None, refusals: Mapping[str, Ending]) -> Ending | None:
    """Clients and frameworks wrap a refusal in errors of their own, but keep its words."""
    causes, seen = [error], set[int]()
    for cause in causes:
        if cause is None or id(cause) in seen:
            continue
        seen.add(id(cause))
        if limit := next((refusals[text] for text in refusals if text in describe(cause)), None):
            return limit
        causes += [cause.__cause__, *getattr(cause, "exceptions", ())]
    return None


def _pay(episode: Episode, calls: Calls, result: object) -> None:
    fields = result if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in fields or not _RESULT_KEYS.issuperset(fields):
        raise ContractError("a dict must hold reward, and may hold success and metrics", result)
    given, turns = fields["reward"], episode.turns
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, Mapping):
        answer_ids = calls.answer_ids
        if unknown := [key for key in given if key not in answer_ids]:
            raise ContractError("rewards by call need the ids of the completions", unknown[0])
        given = [given.get(answer_id, 0.0) for answer_id in answer_ids]
    elif not isinstance(given, list | tuple):
        given = [0.0] * (len(turns) - 1) + [given]
    elif calls.overlapped:
        problem = "calls overlapped, so they have no order: give {'reward': {completion.id: n}}"
        raise ContractError(problem, given)
    if len(given) != len(turns):
        raise ContractError(f"{len(turns)} calls were answered, and each needs a reward", given)
    outcome = step_outcome(("", 0.0, True, False, fields))
    for turn, reward in zip(turns, finite_rewards(given), strict=True):
        turn.reward = reward
    episode.success, episode.metrics = outcome.success, outcome.metrics


async def _is_blocked(thread: LoopThread) -> bool:
    answered, _ = await asyncio.wait([asyncio.wrap_future(thread.submit(_nothing()))], timeout=1)
    if not answered and thread is _shared_thread():
        _log.warning("A function blocks the loop that all share. Set env.runs_in=thread.")
        _shared_thread.cache_clear()
    return not answered


async def _nothing() -> None:
    pass


@cache
def _shared_thread() -> LoopThread:
    """For the life of the process, as the clients and locks that the functions share are."""
    return LoopThread("agentrl-agents")
