"""The function or class that `env.id` names, if that plays through the gateway."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agentrl.config.playing import EnvConfig
from agentrl.config.schema import Recipe
from agentrl.env.registry import AgentFunction, env_creator
from agentrl.env.tasks.files import TaskTable
from agentrl.env.workers.function_host import own_tasks, plays_through_the_gateway
from agentrl.env.workers.function_process import FunctionProcess
from agentrl.env.workers.worker import WorkerError
from agentrl.errors import InputError
from agentrl.plugins import check_option_names
from agentrl.run.setup.plugin_checks import construct


@dataclass(frozen=True)
class GatewayAgent:
    function: AgentFunction
    tasks: Mapping[str, TaskTable]
    """Those that it brings, by split."""
    close: Callable[[], None]


async def gateway_agent(recipe: Recipe, needs_teacher: bool) -> GatewayAgent:
    config = recipe.env
    assert config is not None
    if config.runs_in == "ray":
        raise InputError(f"env.runs_in: the function {config.id} cannot run on Ray.")
    if config.differs("workers"):
        raise InputError(f"env.workers: one process plays all the episodes of {config.id}.")
    if recipe.eval.url is not None:
        raise InputError(f"eval.url: {config.id} needs no gateway for that. Call it with the URL.")
    if needs_teacher:
        raise InputError(f"{config.id} is a function, and has no teacher. Set sft.chats.")
    if config.runs_in == "process":
        process = FunctionProcess(config)
        try:
            return _agent(recipe, config, process, process.close, **await process.opened())
        except WorkerError as error:
            raise InputError(f"env: {config.id} {error}") from error
    creator = env_creator(config)
    if not inspect.isclass(creator):
        return GatewayAgent(creator, {}, lambda: None)
    built: Any = construct("env", lambda: creator(**copy.deepcopy(config.options)))
    tasks, pause = construct("env", lambda: own_tasks(built)), getattr(built, "longest_pause", 0)
    return _agent(recipe, config, built, lambda: None, tasks, pause)


def _agent(
    recipe: Recipe,
    config: EnvConfig,
    built: AgentFunction,
    close: Callable[[], None],
    tasks: Mapping[str, list[Any] | None],
    longest_pause: float,
) -> GatewayAgent:
    if config.timeout <= longest_pause:  # or the model could stall its way out of a low reward
        raise InputError(
            f"env.timeout: {config.id} may make no call for {longest_pause:g} s. Set it above that."
        )
    tables = {s: _table(config.id, s, rows) for s, rows in tasks.items() if rows is not None}
    if tables and (recipe.tasks.train or recipe.tasks.eval):
        raise InputError(f"tasks: {config.id} brings its own tasks, and would ignore the files.")
    # It got its options when it was built.
    return GatewayAgent(lambda task, base_url, /, **_: built(task, base_url), tables, close)


def _table(name: str, split: str, rows: list[Any]) -> TaskTable:
    """The rows stay as they are, without the usual column names that a file's get."""
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"env: tasks('{split}') of {name} must give one or more dicts, or None.")
    table = TaskTable()
    for row in rows:
        table.append(row, name)
    return table


def is_gateway_agent(config: EnvConfig) -> bool:
    """As far as this Python can tell: with `env.python`, only that one can import it."""
    if config.python is not None:
        return False
    creator = env_creator(config)
    if not plays_through_the_gateway(creator):
        if inspect.isfunction(creator) and "base_url" in inspect.signature(creator).parameters:
            raise InputError(
                f"env.id: declare {config.id} with `async def`. It may block if env.runs_in=thread."
            )
        return False
    is_class = inspect.isclass(creator)
    check_option_names("env.options", config.id, creator, config.options, skip=0 if is_class else 2)
    try:
        if not is_class:
            inspect.signature(creator).bind("task", "base_url", **config.options)
    except TypeError as error:
        raise InputError(
            f"env.id: {config.id} is called with (task, base_url, **env.options): {error}."
        ) from error
    return True
