"""One environment instance in play, with a deadline on each call and typed failures."""

import asyncio
import copy
import inspect
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from agentrl.config.schema import EnvConfig
from agentrl.env.outcomes import ContractError, Outcome, as_action, reset_outcome, step_outcome
from agentrl.env.registry import EnvFactory
from agentrl.env.tasks import Task
from agentrl.episode import Action, Ending, EpisodeError
from agentrl.errors import describe

T = TypeVar("T")


class RunningEnv:
    """Calls run in the event loop, so only an async one can be cut off at its deadline."""

    def __init__(self, config: EnvConfig, factory: EnvFactory) -> None:
        self._config = config
        self._factory = factory
        self._env: Any = None

    async def reset(self, task: Task) -> Outcome:
        self._env = await self._call("__init__", self._factory, lambda env: env)
        options = {"task": copy.deepcopy(task.row), "split": task.split}
        return await self._call(
            "reset", lambda: self._env.reset(seed=task.seed, options=options), reset_outcome
        )

    async def step(self, action: Action) -> Outcome:
        return await self._call("step", lambda: self._env.step(action), step_outcome)

    async def demonstrate(self, skill: float, rng: np.random.Generator) -> Action:
        return await self._call("demonstrate", lambda: self._env.demonstrate(skill, rng), as_action)

    async def close(self) -> None:
        if hasattr(self._env, "close"):
            await self._call("close", self._env.close, lambda _: None)

    async def _call(self, method: str, call: Callable[[], Any], check: Callable[[Any], T]) -> T:
        where, limit = f"{self._config.id}.{method}", self._config.timeout
        started = time.monotonic()
        deadline = asyncio.timeout(limit)
        try:
            result = call()
            late = time.monotonic() - started > limit
            if inspect.isawaitable(result):
                async with deadline:
                    result = await result
            if not late:
                return check(result)
        except ContractError as error:
            raise EpisodeError(Ending.ENV_ERROR, f"{where}: {error}") from error
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error  # the run is stopping
            if not deadline.expired():
                frame = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{Path(frame.filename).name}, line {frame.lineno}"
                message = f"{where} raised {describe(error)} ({place})"
                raise EpisodeError(Ending.ENV_ERROR, message) from error
        raise EpisodeError(Ending.ENV_TIMEOUT, f"{where} took over env.timeout ({limit:g} s)")
