"""Finding users' code by name, and checking the options meant for it."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import chdir, suppress
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from agentrl.errors import InputError, describe, suggest
from agentrl.objects import is_object_name, object_named
from agentrl.seeds import derive_seed
from agentrl.sources import Source, local_sources

_IMPORTED: dict[str, dict[Path, Source]] = {}
"""The modules that a recipe had imported, each with its own file first."""
_FOLDERS: list[str] = []
"""Those that were put on the path for a plugin's neighbours."""


def load_plugin(key: str, name: str, group: str, also_known: Iterable[str] = ()) -> Any:
    """What recipe key `key` names: an entry point of `group`, `module:Name` or `file.py:Name`."""
    if is_object_name(name):
        return object_named(key, name)
    installed = installed_plugins(group)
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


def installed_plugins(group: str) -> EntryPoints:
    """Read again only when the path or a folder on it changes: it opens a file in each package."""
    folders = filter(Path.exists, map(Path, sys.path))
    return _entry_points(group, *((each.absolute(), each.stat().st_mtime_ns) for each in folders))


@lru_cache(16)
def _entry_points(group: str, *state_of_the_path: object) -> EntryPoints:
    return entry_points(group=group)


def import_source(key: str, source: str) -> ModuleType:
    try:
        with chdir(os.curdir):  # it may not move the run
            return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: cannot import {source}. {describe(error)}") from error


def forget_edited_plugins() -> None:
    """So that a new run in the same process plays the code that is on disk."""
    for name, sources in list(_IMPORTED.items()):
        if local_sources(next(iter(sources))) != sources:
            del _IMPORTED[name]
            sys.modules.pop(name, None)
            _unload(sources)


def _unload(files: Iterable[Path]) -> None:
    names = set(map(str, files))
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file in names and name != "__main__":
            del sys.modules[name]
    for file in names:  # bytecode is taken as current by its second and its size alone
        with suppress(OSError):
            Path(importlib.util.cache_from_source(file)).unlink()
    importlib.invalidate_caches()


def _import_module(name: str) -> ModuleType:
    is_new, module = name not in sys.modules, importlib.import_module(name)
    if is_new and (file := getattr(module, "__file__", None)) and not is_shipped(name):
        _IMPORTED[name] = local_sources(Path(file))
    return module


def is_shipped(module: str) -> bool:
    return module.partition(".")[0] in ("agentrl", "agentrl_envs", "agentrl_agents")


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve(strict=True)
    name = f"_agentrl_plugin_{path.stem}_{derive_seed(str(path)):x}"
    if name not in sys.modules:
        spec, sources = importlib.util.spec_from_file_location(name, path), local_sources(path)
        assert spec is not None and spec.loader is not None
        _prefer_neighbours(path.parent, sources)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        _IMPORTED[name] = sources
    return sys.modules[name]


def _prefer_neighbours(folder: Path, sources: Iterable[Path]) -> None:
    """It imports the files beside it, even if another plugin has a `utils.py` too."""
    own = [file.relative_to(folder) for file in sources if file.is_relative_to(folder)][1:]
    others = [entry for entry in _FOLDERS if entry != str(folder) and entry in sys.path]
    if namesakes := [Path(o, file) for o in others for file in own if Path(o, file).exists()]:
        _unload(namesakes)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _FOLDERS.append(str(folder))
    for entry in others:
        sys.path.append(sys.path.pop(sys.path.index(entry)))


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
