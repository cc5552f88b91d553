"""What a run is made from, by the recipe key that names it: files, and hashes of their content."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

from agentrl.advantages.estimators import ESTIMATORS
from agentrl.config.loss import BUILT_IN_CLIPS
from agentrl.config.plain_data import CODE_KEYS, ROWS_KEYS, outside_mix
from agentrl.config.references import at, leaves
from agentrl.digests import digest_of, file_digest, file_digests
from agentrl.env.registry import env_creator
from agentrl.errors import InputError
from agentrl.model.hub import local_folder, locate_model, model_files
from agentrl.objects import is_object_name
from agentrl.plugins import is_shipped, load_plugin
from agentrl.redaction import without_secrets
from agentrl.run.setup import RunSetup
from agentrl.sources import local_sources
from agentrl.store.recipe_changes import is_housekeeping, names_a_place
from agentrl.textfiles import read_text

_GROUPS = {
    "agent.id": "agentrl.agents",
    "advantage.estimator": "agentrl.estimators",
    "loss.policy": "agentrl.losses",
}
_NEVER_OUTPUTS = (".py", ".jinja", ".jinja2", ".j2", ".md")
_NAMED_IN_CODE = (".jinja", ".jinja2", ".j2", ".md", ".txt", ".json", ".jsonl", ".csv", ".tsv")


@dataclass(frozen=True)
class Inputs:
    digests: dict[str, str]
    paths: dict[str, list[Path]]
    maybe_outputs: dict[str, tuple[Path, object]]
    """Files that an option or a plugin names, which may be its log or cache, as they were."""

    def changed_files(self) -> dict[str, Path]:
        found = self.maybe_outputs.items()
        return {key: path for key, (path, before) in found if _stamp(path) != before}


def find_inputs(setup: RunSetup, outputs: list[str]) -> Inputs:
    inputs, tree = Inputs(dict(setup.row_digests), {}, {}), setup.recipe.model_dump()
    for place, value in leaves(tree):
        key = ".".join(map(str, place))
        whole_key = key.rpartition(".")[0] if isinstance(place[-1], int) else key
        if not isinstance(value, str) or key in outputs:
            continue
        if outside_mix(whole_key) in ROWS_KEYS:
            inputs.paths.setdefault(whole_key, []).append(Path(value).expanduser())
        elif outside_mix(key) in CODE_KEYS:
            _add_plugin(inputs, key, _plugin(setup, key, value), outputs)
        elif "options" in place or outside_mix(key) in ("judge.prompt", "model.chat_template"):
            _add_named_file(inputs, key, value.rpartition(":")[0] if ".py:" in value else value)
    with suppress(InputError):  # loading it says what is wrong, and a finished run needs none
        inputs.paths["model.path"] = list(filter(None, [local_folder(setup.recipe.model.path)]))
        inputs.digests["model.path"] = model_digest(locate_model(setup.recipe.model))
    safe = without_secrets(tree)
    for place in setup.recipe.references:
        key, value = ".".join(map(str, place)), at(tree, place)
        if not (is_housekeeping(key) or names_a_place(key)) and at(safe, place) == value:
            # Too short to give away a secret that has no secret's name.
            inputs.digests.setdefault(key, digest_of([str(value)])[:4])
    return inputs


def model_digest(folder: Path) -> str:
    return _digest_of_files(tuple((file.absolute(), _stamp(file)) for file in model_files(folder)))


@lru_cache(maxsize=8)  # each run of a sweep asks
def _digest_of_files(stamped: tuple[tuple[Path, object], ...]) -> str:
    return digest_of(map(str, file_digests(file for file, _ in stamped).items()))


def _stamp(path: Path) -> object:
    with suppress(OSError, ValueError):
        return (status := path.stat()).st_ino, status.st_size, status.st_ctime_ns
    return None


def _plugin(setup: RunSetup, key: str, name: str) -> Any:
    """Its file, or the object itself where that has none of its own. None for a shipped one."""
    kind, member = outside_mix(key), key.split(".")[1] if key.startswith("mix.") else None
    is_used = setup.command == "train" or kind in ("env.id", "agent.id")
    if not is_used or name in ESTIMATORS or name in BUILT_IN_CLIPS:
        return None
    if (source := name.rpartition(":")[0]).endswith(".py"):
        return Path(source).expanduser().resolve()
    if kind != "env.id":
        found = load_plugin(key, name, _GROUPS[kind])
    elif (config := setup.members[member].env).python is None:
        found = env_creator(config)
    else:  # only its own Python can find it
        return None
    module = sys.modules.get(getattr(found, "__module__", ""))
    if module is None or module.__name__ == "__main__" or is_object_name(name):
        return found
    return None if is_shipped(module.__name__) else Path(getattr(module, "__file__", "")).resolve()


def _add_plugin(inputs: Inputs, key: str, plugin: Any, outputs: list[str]) -> None:
    if not isinstance(plugin, Path):
        inputs.digests.update({key: digest_of(_code_of(plugin))} if plugin is not None else {})
        return
    sources = local_sources(plugin)
    inputs.digests[key] = digest_of(sorted(source.code for source in sources.values()))
    inputs.paths[key] = list(sources)
    for file, source in sources.items():
        for name in source.strings:
            if name.endswith(_NAMED_IN_CODE) and (own := f"{key}:{name}") not in outputs:
                _add_named_file(inputs, own, name)
                _add_named_file(inputs, own, str(file.parent / name))


def _add_named_file(inputs: Inputs, key: str, name: str) -> None:
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path raises on some text)
    exists = os.path.isfile(path)  # noqa: PTH113 (as above)
    if exists and path.suffix == ".py":
        _add_plugin(inputs, key, path, [])
    elif exists:
        inputs.digests[key], inputs.paths[key] = _content_digest(path), [path]
    is_unseen = not exists and path.suffix and key not in inputs.digests
    if (exists or is_unseen) and path.suffix not in _NEVER_OUTPUTS and "\n" not in name:
        inputs.maybe_outputs[key] = path, _stamp(path)


def _content_digest(path: Path) -> str:
    """Other line ends or another encoding are no change to a prompt."""
    if path.suffix in _NEVER_OUTPUTS:
        return digest_of([read_text(path)])
    return file_digest(path)


def _code_of(value: Any) -> Iterator[str]:
    """Of a class or a function from a script or a notebook, whose other lines do not count."""
    if isinstance(value, partial):
        yield from _code_of(value.func)
    elif isinstance(value, CodeType):
        yield from (value.co_code.hex(), *value.co_names)
        for constant in value.co_consts:
            in_order = sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            yield from _code_of(constant) if isinstance(constant, CodeType) else [repr(in_order)]
    elif inspect.isfunction(value):
        yield from _code_of(inspect.unwrap(value).__code__)
        yield repr(
            [each for each in value.__defaults__ or () if isinstance(each, float | int | str)]
        )
    else:
        own = value if isinstance(value, type) else type(value)
        for kind in (each for each in own.__mro__ if each.__module__ == own.__module__):
            members = (getattr(each, "_function", each) for each in vars(kind).values())  # tools
            for function in filter(inspect.isfunction, members):
                yield from _code_of(function)
