"""The installed environments, and their options."""

import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

from agentrl.errors import InputError
from agentrl.plugins import installed_plugins, load_plugin

_GROUP = "agentrl.envs"
_DEFAULT_CHARACTERS = 60


def installed_environments() -> list[str]:
    return sorted(installed_plugins(_GROUP).names)


def describe_environments() -> Iterator[str]:
    """A paragraph for each. One that cannot be imported says why, and the others go on."""
    for name in installed_environments():
        try:
            creator = load_plugin(name, name, _GROUP)
        except InputError as error:
            yield str(error)
            continue
        if not callable(creator):
            yield f"{name}: its entry point is not an environment class."
            continue
        summary = (creator.__doc__ or "").strip().partition("\n")[0]
        yield "\n".join([f"{name}: {summary}" if summary else name, *_options(creator)])


def _options(creator: Callable[..., Any]) -> Iterator[str]:
    parameters = list(inspect.signature(creator).parameters.values())
    # A function for the gateway takes its task and its URL first.
    for parameter in parameters[2 if inspect.iscoroutinefunction(creator) else 0 :]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required = parameter.default is parameter.empty
            yield f"  {parameter.name}: {'(required)' if required else _shown(parameter.default)}"


def _shown(default: object) -> str:
    """As a recipe would spell it."""
    try:
        text = json.dumps(default, ensure_ascii=False, default=repr)
    except (TypeError, ValueError):
        text = repr(default)
    return text if len(text) <= _DEFAULT_CHARACTERS else f"{text[: _DEFAULT_CHARACTERS - 3]}..."
