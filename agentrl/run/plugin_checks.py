"""Building a recipe's environment and agent once, so that wrong options show before a run."""

import asyncio
import inspect
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from agentrl.config.playing import EnvConfig
from agentrl.config.problems import explain
from agentrl.config.schema import Recipe
from agentrl.env.contract import has_teacher
from agentrl.env.hosts import Host, make_host
from agentrl.env.registry import env_factory
from agentrl.env.workers import WorkerError
from agentrl.errors import InputError, describe
from agentrl.plugins import check_names

T = TypeVar("T")


async def checked_host(recipe: Recipe, needs_teacher: bool) -> Host | None:
    if recipe.env is None:
        return None
    if recipe.env.python is not None:  # only that Python can import it
        await _check_in_its_own_python(recipe.env, recipe.env.python)
        return make_host(recipe.env, None)
    make_env = env_factory(recipe.env)
    env: Any = construct("env", make_env)
    with suppress(Exception):  # it may well expect a reset first
        if inspect.isawaitable(pending := env.close()):
            await asyncio.wait_for(pending, recipe.env.timeout)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise InputError(f"env.id: {recipe.env.id} is not an environment: it needs reset and step.")
    if needs_teacher and not has_teacher(env):
        raise InputError(
            f"{recipe.env.id} has no teacher. Give it a `demonstrate` method, or set sft.chats."
        )
    return make_host(recipe.env, make_env)


async def _check_in_its_own_python(config: EnvConfig, python: str) -> None:
    if shutil.which(Path(python).expanduser()) is None:
        raise InputError(f"env.python: there is no program {python}.")
    with closing(make_host(config, None)) as host:
        try:
            async with host.seat() as seat:
                if (known := await seat.call("options", None)) is not None:
                    check_names("env.options", config.id, known, config.options)
                await seat.call("__init__", None)
        except (WorkerError, TimeoutError) as error:
            raise InputError(f"env: in {python}, {config.id} {error}") from error


def construct(section: str, factory: Callable[[], T]) -> T:
    try:
        return factory()
    except ValidationError as error:
        raise InputError(explain(error, prefix=f"{section}.options.")) from error
    except Exception as error:
        cause = error if isinstance(error, InputError) else describe(error)
        raise InputError(f"{section}.options: {cause}") from error
