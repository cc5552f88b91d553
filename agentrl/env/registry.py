"""Environments by name, in Gymnasium's registry."""

import copy
import importlib.util
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec

from agentrl.config.playing import EnvConfig
from agentrl.errors import InputError, suggest
from agentrl.objects import is_object_name
from agentrl.plugins import check_option_names, import_source, installed_plugins, load_plugin

EnvClass = TypeVar("EnvClass", bound=type[gymnasium.Env[Any, Any]])
EnvFactory = Callable[[], Any]
AgentFunction = Callable[..., Awaitable[object]]
"""`(task, base_url, **options)`: it plays a whole episode through the gateway."""


def register(name: str) -> Callable[[EnvClass], EnvClass]:
    """A class decorator that makes `name` usable as `env.id` and in `gymnasium.make`."""

    def decorate(env_class: EnvClass) -> EnvClass:
        creator: Any = env_class
        gymnasium.register(name, entry_point=creator, disable_env_checker=True)
        return env_class

    return decorate


def env_spec(config: EnvConfig) -> EnvSpec | None:
    """As in Gymnasium, `module:Name-v0` imports the module that registers that name."""
    source, _, name = config.id.rpartition(":")
    if not source or name.isidentifier() or config.python:
        return gymnasium.registry.get(config.id)
    import_source("env.id", source)
    if name not in gymnasium.registry:
        raise InputError(
            f"env.id: {source} registers no '{name}'. {suggest(name, gymnasium.registry)}"
        )
    return gymnasium.registry[name]


def env_creator(config: EnvConfig) -> Callable[..., Any]:
    spec = env_spec(config)
    creator: Any = config.id if spec is None else spec.entry_point
    if isinstance(creator, str):
        registered = (
            name for name, s in gymnasium.registry.items() if isinstance(s.entry_point, type)
        )
        creator = load_plugin("env.id", creator, "agentrl.envs", also_known=registered)
    if not callable(creator):
        raise InputError(f"env.id: {config.id} is not an environment class.")
    return cast(Callable[..., Any], creator)


def env_factory(config: EnvConfig) -> EnvFactory:
    """Builds the bare environment: Gymnasium's wrappers break on async methods."""
    spec, creator = env_spec(config), env_creator(config)
    check_option_names("env.options", config.id, creator, config.options)
    options = config.options if spec is None else spec.kwargs | config.options
    # Copied, so that an environment that edits its options cannot affect another episode.
    return lambda: creator(**copy.deepcopy(options))


def env_target(config: EnvConfig) -> tuple[str, dict[str, Any]]:
    """What a worker process must import, as `module:Class` or `file.py:Class`, and its options."""
    spec = env_spec(config)
    if is_object_name(config.id):
        return _importable(env_creator(config), config), config.options
    if spec is None and ":" in config.id:
        return config.id, config.options
    if spec is None or config.python:
        installed = installed_plugins("agentrl.envs")
        if config.id not in installed.names:
            raise InputError(
                f"env.id: '{config.id}' is unknown. {suggest(config.id, installed.names)}"
            )
        entry = installed[config.id]
        # Another Python does not have the plugin installed, but can load its file.
        found = importlib.util.find_spec(entry.module) if config.python else None
        return f"{found.origin if found else entry.module}:{entry.attr}", config.options
    creator: Any = spec.entry_point
    target = creator if isinstance(creator, str) else _importable(creator, config)
    return target, spec.kwargs | config.options


def _importable(creator: Any, config: EnvConfig) -> str:
    module, name = sys.modules.get(creator.__module__), getattr(creator, "__qualname__", "<")
    has_name = not creator.__module__.startswith(("__main__", "_agentrl"))
    source = creator.__module__ if has_name else getattr(module, "__file__", None)
    # A script would run again there, and without what it set under its `__main__` guard.
    is_in_script = is_object_name(config.id) and creator.__module__ == "__main__"
    if source is None or is_in_script or getattr(module, name, None) is not creator:
        raise InputError(
            f"env.runs_in: another process cannot import {config.id}. Define it at the top level "
            "of a module, apart from your script, or set env.runs_in=thread."
        )
    return f"{source}:{name}"
