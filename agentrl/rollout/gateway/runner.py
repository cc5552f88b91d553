"""Running the user's function for one episode, and how that episode then ends."""

import asyncio
import copy
import logging
import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any

from agentrl.config.playing import EnvConfig
from agentrl.env.loop_thread import LoopThread
from agentrl.env.outcomes import ContractError
from agentrl.env.registry import AgentFunction
from agentrl.env.tasks.source import Task
from agentrl.env.workers.function_process import HostedError
from agentrl.episode import Ending, Episode, EpisodeError
from agentrl.errors import describe
from agentrl.rollout.gateway.calls import Calls
from agentrl.rollout.gateway.results import pay
from agentrl.rollout.gateway.server import Server
from agentrl.tracebacks import raised, users_place
from agentrl.watchdog.calls import run_within

# Clients of the Responses API raise these where a limit on tokens has ended a reply.
_CUT_REPLY = dict.fromkeys(
    ["`response.incomplete`", "`response.completed` event"], Ending.TRUNCATED
)
_log = logging.getLogger(__name__)


class BlockedError(Exception):
    """Some function holds up the event loop that they all share."""


@dataclass(frozen=True)
class _Raised:
    message: str
    error: BaseException | None = None


@dataclass(frozen=True)
class FunctionRunner:
    env_config: EnvConfig
    function: AgentFunction
    server: Server

    async def play(self, episode: Episode, task: Task, calls: Calls, alone: bool) -> None:
        """Give `episode` its turns, rewards and ending. `alone` is in a thread of its own."""
        async with self.server.serving(calls) as base_url:
            try:
                result = await self._run(task, base_url, calls, alone)
            finally:
                calls.finish()
        episode.ending = self._settle(episode, calls, result)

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
                        raise BlockedError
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
        except HostedError as error:
            return _Raised(str(error), error)
        except (Exception, SystemExit) as error:
            return _Raised(raised(error), error)

    def _settle(self, episode: Episode, calls: Calls, result: object) -> Ending:
        name = self.env_config.id
        if calls.failure is not None:  # even if the function made light of it
            raise calls.failure
        if not episode.turns and Ending.CONTEXT_FULL in calls.refusals.values():
            raise EpisodeError(Ending.PROMPT_TOO_LONG, "The first call fills rollout.max_context")
        if isinstance(result, _Raised):
            was_cut = any(turn.action.cut_off for turn in episode.turns)
            limit = _limit_behind(result.error, calls.refusals | (_CUT_REPLY if was_cut else {}))
            if limit is None or not episode.turns:
                raise EpisodeError(Ending.AGENT_ERROR, f"{name} {result.message}")
            episode.unsettled = True  # the refusal stopped it, before it had earned anything
            return limit
        if not episode.turns:
            problem = f"{name} made no call to its base URL that could be answered"
            raise EpisodeError(Ending.AGENT_ERROR, problem)
        try:
            pay(episode, calls, result)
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
