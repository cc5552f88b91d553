"""One environment instance in play: checked results, and typed failures."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from agentrl.config.playing import EnvConfig
from agentrl.env.outcomes import (
    ContractError,
    Outcome,
    cut_outcome,
    reset_outcome,
    step_outcome,
    teachers_action,
)
from agentrl.env.pools import EnvHandle
from agentrl.env.registry import env_spec
from agentrl.env.tasks.source import Task
from agentrl.env.workers.worker import WorkerError
from agentrl.episode import Action, Ending, EpisodeError
from agentrl.tracebacks import users_place

T = TypeVar("T")


class Snapshot(NamedTuple):
    own: Any
    np_random: Any
    """Or a restored episode would draw its first numbers again."""
    steps: int


class RunningEnv:
    """`async with` closes it."""

    def __init__(self, config: EnvConfig, handle: EnvHandle) -> None:
        self._config = config
        self._handle = handle
        self._built = False
        self._steps = 0
        self.is_out_of_steps = False
        """Gymnasium's `max_episode_steps` has cut it, which the environment cannot know."""
        self._max_steps = getattr(env_spec(config), "max_episode_steps", None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            await self.close()
        except EpisodeError:
            if error is None:  # otherwise the first failure says more
                raise

    async def reset(self, task: Task) -> Outcome:
        try:
            await self._call("__init__", None, _ignore)
        except asyncio.CancelledError:  # a thread or a process goes on building it
            self._built = True
            raise
        self._built, self._steps = True, 0
        options = {"task": copy.deepcopy(task.row), "split": task.split}
        check = partial(reset_outcome, as_step=self._checked_step)
        return await self._call("reset", {"seed": task.seed, "options": options}, check)

    async def step(self, action: Action) -> Outcome:
        outcome = await self._call("step", action, self._checked_step)
        self._steps += 1
        # The work of Gymnasium's TimeLimit, which cannot wrap an async environment.
        is_over = outcome.terminated or outcome.truncated
        self.is_out_of_steps = self._steps == self._max_steps and not is_over
        return replace(outcome, truncated=True) if self._steps == self._max_steps else outcome

    async def outcomes(
        self, task: Task, choose: Callable[[], Awaitable[Action | None]]
    ) -> AsyncIterator[Outcome]:
        """The turn loop without an agent: `reset`, then `step` until the end or until None."""
        yield (seen := await self.reset(task))
        while not (seen.terminated or seen.truncated) and (action := await choose()) is not None:
            yield (seen := await self.step(action))

    async def settle(self, ending: Ending) -> Outcome | None:
        """Tell it of a cut. None if it does not say what it owes."""
        limit = Ending.MAX_TURNS if self.is_out_of_steps else ending
        check = partial(cut_outcome, as_step=self._checked_step)
        return await self._call("on_cut", limit.value, check)

    async def snapshot(self) -> Snapshot | None:
        if (own := await self._call("snapshot", None, _own_copy)) is None:
            return None
        return Snapshot(own, await self._call("np_random", None, _own_copy), self._steps)

    async def restore(self, snapshot: Snapshot) -> None:
        await self._call("np_random", snapshot.np_random, _ignore)
        await self._call("restore", _own_copy(snapshot.own), _ignore)
        self._steps = snapshot.steps

    async def demonstrate(self, skill: float, seed: int) -> Action:
        return await self._call("demonstrate", {"skill": skill, "seed": seed}, teachers_action)

    async def close(self) -> None:
        if not self._built:
            return
        try:
            await self._call("close", None, _ignore)
        except asyncio.CancelledError:  # the run may go on, so nothing may stay half open
            await self._call("close", None, _ignore)
            raise

    def _checked_step(self, result: object) -> Outcome:
        return step_outcome(result)

    async def _call(self, method: str, argument: Any, check: Callable[[Any], T]) -> T:
        where = f"{self._config.id}.{method}"
        try:
            return check(await self._handle.call(method, argument))
        except ContractError as error:
            raise EpisodeError(Ending.ENV_ERROR, f"{where}: {error}") from error
        except WorkerError as error:
            raise EpisodeError(Ending.ENV_ERROR, f"{where} {error}") from error
        except TimeoutError as error:
            place = users_place(getattr(error, "frames", []))
            message = f"{where} took over env.timeout ({self._config.timeout:g} s){place}"
            raise EpisodeError(Ending.ENV_TIMEOUT, message) from None


def _ignore(result: object) -> None:
    pass


def _own_copy(snapshot: object) -> object:
    try:
        return copy.deepcopy(snapshot)
    except Exception as error:
        raise ContractError(
            f"a snapshot must be one that can be copied ({error})", snapshot
        ) from error
