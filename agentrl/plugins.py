"""Finding users' code by name, and checking the options meant for it."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from agentrl.errors import InputError, describe, suggest
from agentrl.objects import is_object_name, object_named
from agentrl.seeds import derive_seed


def load_plugin(key: str, name: str, group: str, also_known: Iterable[str] = ()) -> Any:
    """What recipe key `key` names: an entry point of `group`, `module:Name` or `file.py:Name`."""
    if is_object_name(name):
        return object_named(key, name)
    installed = entry_points(group=group)
    if name in installed.names:
        target = installed[name].value
    elif ":" in name:
        target = name
    else:
        raise InputError(
            f"{key}: nothing is registered as '{name}'. "
            f"{suggest(name, {*installed.names, *also_known})} "
            "Your own is named as file.py:name or module:name."
        )
    source, _, attribute = target.rpartition(":")
    module = import_source(key, source)
    if not hasattr(module, attribute):
        public = (name for name in vars(module) if not name.startswith("_"))
        raise InputError(f"{key}: {source} has no '{attribute}'. {suggest(attribute, public)}")
    return getattr(module, attribute)


def import_source(key: str, source: str) -> ModuleType:
    try:
        is_file = source.endswith(".py")
        return _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: cannot import {source}. {describe(error)}") from error


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve(strict=True)
    name = f"_agentrl_plugin_{path.stem}_{derive_seed(str(path)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import the files beside it
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def check_option_names(
    key: str, owner: str, receiver: Callable[..., object], options: Iterable[str], skip: int = 0
) -> None:
    """Refuse options that `receiver` does not take after its first `skip` arguments."""
    parameters = list(inspect.signature(receiver).parameters.values())[skip:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    check_names(key, owner, [parameter.name for parameter in parameters], options)


def check_names(key: str, owner: str, known: list[str], options: Iterable[str]) -> None:
    for option in options:
        if option not in known:
            raise InputError(
                f"{key}.{option}: {owner} has no such option. {suggest(option, known)}"
            )
