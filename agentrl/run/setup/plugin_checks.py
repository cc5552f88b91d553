"""Building a recipe's environment and agent once, so that wrong options show before a run."""

import math
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from gymnasium.spaces import Discrete
from pydantic import ValidationError

from agentrl.cluster.env_workers import RayPool
from agentrl.config.playing import EnvConfig
from agentrl.config.problems import explain
from agentrl.config.schema import Recipe
from agentrl.env.contract import has_teacher
from agentrl.env.dispatch import invoke
from agentrl.env.pools import EnvPool, make_pool
from agentrl.env.registry import EnvFactory, env_factory
from agentrl.env.roles import checked_roles
from agentrl.env.workers.worker import WorkerError
from agentrl.errors import AbsentError, InputError
from agentrl.plugins import check_names
from agentrl.tracebacks import raised, users_place
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import call_within, run_within

T = TypeVar("T")


async def checked_pool(
    recipe: Recipe, needs_teacher: bool
) -> tuple[EnvPool, tuple[str, ...]] | None:
    """With the environment's roles. None if `env.python` finds that it is a gateway function."""
    assert recipe.env is not None
    if recipe.env.python is not None:  # only that Python can import it
        roles = await _check_in_its_own_python(recipe.env, recipe.env.python)
        return None if roles is None else (_pool(recipe, None), roles)
    make_env = env_factory(recipe.env)
    env: Any = construct("env", make_env, recipe.env.timeout)
    with suppress(Exception, SystemExit):  # it may well expect a reset first
        await run_within(recipe.env.timeout, env.close)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise InputError(f"env.id: {recipe.env.id} is not an environment: it needs reset and step.")
    if isinstance(getattr(env, "action_space", None), Discrete):
        raise InputError(
            f"env.id: {recipe.env.id} takes numbers, not text. Play it through the wrapper: "
            f"env.id=gym env.options.id={recipe.env.id}"
        )
    if needs_teacher and not has_teacher(env):
        raise InputError(
            f"{recipe.env.id} has no teacher. Give it a `demonstrate` method, or set sft.chats."
        )
    for key, player in recipe.env.fixed_players.items():
        if player.skill is not None and not has_teacher(env):
            raise InputError(f"env.{key}.skill: {recipe.env.id} has no `demonstrate` method.")
    roles = checked_roles(recipe.env.id, invoke(env, "roles", None))
    return _pool(recipe, make_env), roles


def _pool(recipe: Recipe, make_env: EnvFactory | None) -> EnvPool:
    assert recipe.env is not None
    return RayPool(recipe) if recipe.env.runs_in == "ray" else make_pool(recipe.env, make_env)


async def _check_in_its_own_python(config: EnvConfig, python: str) -> tuple[str, ...] | None:
    if shutil.which(Path(python).expanduser()) is None:
        raise AbsentError(f"env.python: there is no program {python}.")
    with closing(make_pool(config, None)) as pool:
        try:
            async with pool.acquire() as handle:
                if (known := await handle.call("options", None)) is not None:
                    check_names("env.options", config.id, known, config.options)
                if await handle.call("host", ["plays"]):
                    return None
                await handle.call("__init__", None)
                return checked_roles(config.id, await handle.call("roles", None))
        except (WorkerError, TimeoutError) as error:
            raise InputError(f"env: in {python}, {config.id} {error}") from error


def construct(section: str, factory: Callable[[], T], timeout: float = math.inf) -> T:
    try:
        return call_within(timeout, factory)
    except ValidationError as error:
        raise InputError(explain(error, prefix=f"{section}.options.")) from error
    except Overdue as overdue:
        problem = f"building it took over env.timeout ({timeout:g} s){users_place(overdue.frames)}"
        raise InputError(f"{section}.id: {problem}.") from None
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, InputError) else raised(error).removeprefix("raised ")
        raise InputError(f"{section}.options: {cause}") from error
