"""Building a recipe's environment and agent once, so that wrong options show before a run."""

import inspect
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
from agentrl.env.pools import EnvPool, make_pool
from agentrl.env.registry import AgentFunction, EnvFactory, env_creator, env_factory
from agentrl.env.roles import checked_roles
from agentrl.env.worker_main import invoke, raised, users_place
from agentrl.env.workers import WorkerError
from agentrl.errors import AbsentError, InputError
from agentrl.plugins import check_names, check_option_names
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import call_within, run_within

T = TypeVar("T")


def agent_function(recipe: Recipe, needs_teacher: bool) -> AgentFunction | None:
    """What `env.id` names, if that plays through the gateway."""
    config = recipe.env
    assert config is not None
    if config.python is not None:
        return None
    function = env_creator(config)
    if not inspect.iscoroutinefunction(function):
        if inspect.isfunction(function) and "base_url" in inspect.signature(function).parameters:
            raise InputError(
                f"env.id: declare {config.id} with `async def`. It may block if env.runs_in=thread."
            )
        return None
    check_option_names("env.options", config.id, function, config.options, skip=2)
    try:
        inspect.signature(function).bind("task", "base_url", **config.options)
    except TypeError as error:
        raise InputError(
            f"env.id: {config.id} is called with (task, base_url, **env.options): {error}."
        ) from error
    if config.runs_in not in ("loop", "thread"):
        raise InputError(f"env.runs_in: the function {config.id} runs in a loop or a thread.")
    if recipe.eval.url is not None:
        raise InputError(f"eval.url: {config.id} needs no gateway for that. Call it with the URL.")
    if needs_teacher:
        raise InputError(f"{config.id} is a function, and has no teacher. Set sft.chats.")
    return function


async def checked_pool(recipe: Recipe, needs_teacher: bool) -> tuple[EnvPool, tuple[str, ...]]:
    """With the environment's roles."""
    assert recipe.env is not None
    if recipe.env.python is not None:  # only that Python can import it
        roles = await _check_in_its_own_python(recipe.env, recipe.env.python)
        return _pool(recipe, None), roles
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


async def _check_in_its_own_python(config: EnvConfig, python: str) -> tuple[str, ...]:
    if shutil.which(Path(python).expanduser()) is None:
        raise AbsentError(f"env.python: there is no program {python}.")
    with closing(make_pool(config, None)) as pool:
        try:
            async with pool.acquire() as handle:
                if (known := await handle.call("options", None)) is not None:
                    check_names("env.options", config.id, known, config.options)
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
