"""Environments by name, in Gymnasium's registry."""

import copy
import importlib.util
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar

import gymnasium

from agentrl.config.playing import EnvConfig
from agentrl.errors import InputError, suggest
from agentrl.plugins import check_option_names, load_plugin

EnvClass = TypeVar("EnvClass", bound=type[gymnasium.Env[Any, Any]])
EnvFactory = Callable[[], Any]


def register(name: str) -> Callable[[EnvClass], EnvClass]:
    """A class decorator that makes `name` usable as `env.id` and in `gymnasium.make`."""

    def decorate(env_class: EnvClass) -> EnvClass:
        creator: Any = env_class
        gymnasium.register(name, entry_point=creator, disable_env_checker=True)
        return env_class

    return decorate


def env_factory(config: EnvConfig) -> EnvFactory:
    """Builds the bare environment: Gymnasium's wrappers break on async methods."""
    spec = gymnasium.registry.get(config.id)
    creator: Any = config.id if spec is None else spec.entry_point
    if isinstance(creator, str):
        registered = (name for name, s in gymnasium.registry.items() if callable(s.entry_point))
        creator = load_plugin("env.id", creator, "agentrl.envs", also_known=registered)
    if not callable(creator):
        raise InputError(f"env.id: {config.id} is not an environment class.")
    check_option_names("env.options", config.id, creator, config.options)
    options = config.options if spec is None else spec.kwargs | config.options
    # Copied, so that an environment that edits its options cannot affect another episode.
    return lambda: creator(**copy.deepcopy(options))


def env_target(config: EnvConfig) -> tuple[str, dict[str, Any]]:
    """What a worker process must import, as `module:Class` or `file.py:Class`, and its options."""
    if ":" in config.id:
        return config.id, config.options
    spec = gymnasium.registry.get(config.id)
    if spec is None or config.python:
        installed = entry_points(group="agentrl.envs")
        if config.id not in installed.names:
            raise InputError(
                f"env.id: '{config.id}' is unknown. {suggest(config.id, installed.names)}"
            )
        entry = installed[config.id]
        # Another Python does not have the plugin installed, but can load its file.
        found = importlib.util.find_spec(entry.module) if config.python else None
        return f"{found.origin if found else entry.module}:{entry.attr}", config.options
    creator: Any = spec.entry_point
    if not isinstance(creator, str):
        module = sys.modules[creator.__module__]
        importable = module.__name__ != "__main__" and not module.__name__.startswith("_agentrl")
        source = module.__name__ if importable else getattr(module, "__file__", None)
        if source is None or "." in creator.__qualname__:
            raise InputError(
                f"env.runs_in: a process needs {config.id} at the top level of a file."
            )
        creator = f"{source}:{creator.__qualname__}"
    return creator, spec.kwargs | config.options
