"""What a run is made from, by the recipe key that names it: files, and hashes of their content."""

import os
import re
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from agentrl.advantages.credit import ESTIMATORS
from agentrl.config.loss import BUILT_IN_CLIPS
from agentrl.config.plain_data import CODE_KEYS, ROWS_KEYS, outside_mix
from agentrl.config.references import at, leaves
from agentrl.digests import digest_of, file_digest, file_digests
from agentrl.env.registry import env_creator
from agentrl.errors import InputError
from agentrl.model.hf.hub import local_folder, locate_model, model_files
from agentrl.objects import is_object_name
from agentrl.plugins import is_shipped, load_plugin
from agentrl.redaction import without_secrets
from agentrl.rollout.prompts import PROMPT_FILES
from agentrl.run.setup.run_setup import RunSetup
from agentrl.sources import code_of, local_sources
from agentrl.store.recipe_changes import is_housekeeping
from agentrl.textfiles import read_text

_GROUPS = {
    "agent.id": "agentrl.agents",
    "advantage.estimator": "agentrl.estimators",
    "scorer.id": "agentrl.scorers",
    "loss.policy": "agentrl.losses",
    "env.opponent.function": "agentrl.players",
    "env.opponent.agent.id": "agentrl.agents",
}
_SHIPPED: dict[str, Collection[str]] = {
    "advantage.estimator": ESTIMATORS,
    "loss.policy": BUILT_IN_CLIPS,
}
_TEMPLATE_KEYS = ("judge.prompt", "distill.hint", "model.chat_template")
_PROMPTS = (".jinja", ".jinja2", ".j2")
_NAMED_IN_CODE = (*_PROMPTS, ".txt", ".json", ".jsonl", ".csv", ".tsv")


@dataclass(frozen=True)
class Inputs:
    since_ns: int
    """A file that is newer was written by the run's plugins, as they loaded."""
    outputs: list[str]
    digests: dict[str, str] = field(default_factory=dict)
    paths: dict[str, list[Path]] = field(default_factory=dict)
    maybe_outputs: dict[str, tuple[Path, object]] = field(default_factory=dict)
    """Files that an option or a plugin names, which may be its log or cache, as they were."""

    def changed_files(self) -> dict[str, Path]:
        touched = (
            (key, path)
            for key, (path, before) in self.maybe_outputs.items()
            if _stamp(path) != before and key not in self.outputs and path.is_file()
        )
        return {key: path for key, path in touched if file_digest(path) != self.digests.get(key)}

    def add_plugin(self, key: str, plugin: Any, name: str) -> None:
        if plugin is None:
            return
        if not isinstance(plugin, Path):
            self.digests[key] = digest_of(code_of(plugin))
            return
        sources = local_sources(plugin)
        self.digests[key] = digest_of([name, *sorted(each.code for each in sources.values())])
        self.paths[key] = list(sources)
        prompts = {Path(each).name for each in PROMPT_FILES}
        for file, text in ((f, text) for f, source in sources.items() for text in source.strings):
            if text.endswith(_NAMED_IN_CODE) or text.rpartition("/")[2] in prompts:
                self.add_file(f"{key}:{text}", text)
                self.add_file(f"{key}:{text}", str(file.parent / text))

    def add_file(self, key: str, name: str) -> None:
        source, _, attribute = name.rpartition(":")
        is_code = source.endswith(".py")
        path = Path(os.path.expanduser(source if is_code else name)).absolute()  # noqa: PTH111
        if key in self.outputs or "\n" in name:
            return
        if not os.path.isfile(path):  # noqa: PTH113 (Path raises on text that is no file's name)
            if path.suffix and key not in self.digests:
                self.maybe_outputs[key] = path, None
        elif is_code:
            self.add_plugin(key, path, attribute)
        elif path.suffix in _PROMPTS or name in PROMPT_FILES:
            self.digests[key], self.paths[key] = digest_of([read_text(path)]), [path]
        elif path.stat().st_mtime_ns in range(self.since_ns, time.time_ns()):
            self.maybe_outputs[key] = path, None
        else:
            self.digests[key], self.maybe_outputs[key] = file_digest(path), (path, _stamp(path))


def find_inputs(setup: RunSetup, outputs: list[str]) -> Inputs:
    inputs, tree = Inputs(setup.began_ns, list(outputs)), setup.recipe.model_dump()
    inputs.digests.update(setup.row_digests)
    for place, value in leaves(tree):
        key = ".".join(map(str, place))
        if not isinstance(value, str):
            continue
        if outside_mix(whole_key := re.sub(r"\.\d+$", "", key)) in ROWS_KEYS:
            inputs.paths.setdefault(whole_key, []).append(Path(value).expanduser())
        elif outside_mix(key) in CODE_KEYS:
            inputs.add_plugin(key, _plugin(setup, key, value), value.rpartition(":")[2])
        elif "options" in place or outside_mix(key) in _TEMPLATE_KEYS:
            inputs.add_file(key, value)
    held = setup.recipe.held_models() if setup.command == "train" else {}
    for name, member in setup.members.items():
        section = "" if name is None else f"mix.{name}."
        held |= {f"{section}{own.key}.model": own.config for own in member.local_models}
    for key, model in {"model.path": setup.recipe.model, **held}.items():
        with suppress(InputError):  # loading it says what is wrong, and a finished run needs none
            inputs.paths[key] = list(filter(None, [local_folder(model.path)]))
            inputs.digests[key] = model_digest(locate_model(model))
    safe = without_secrets(tree)
    for place in setup.recipe.references:
        key, value = ".".join(map(str, place)), at(tree, place)
        is_hashed = outside_mix(key).startswith(("model.path", "model.revision", *ROWS_KEYS))
        if not (is_housekeeping(key) or is_hashed) and at(safe, place) == value:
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
    is_used = setup.command == "train" or kind.startswith(("env.", "agent."))
    if not is_used or name in _SHIPPED.get(kind, ()):
        return None
    if (source := name.rpartition(":")[0]).endswith(".py"):
        return Path(source).expanduser().resolve()
    if kind != "env.id":
        found = load_plugin(key, name, _GROUPS[kind], _SHIPPED.get(kind, ()))
    elif (config := setup.members[member].env).python is None:
        found = env_creator(config)
    else:  # only its own Python can find it
        return None
    module = sys.modules.get(getattr(found, "__module__", ""))
    if module is None or module.__name__ == "__main__" or is_object_name(name):
        return found
    return None if is_shipped(module.__name__) else Path(getattr(module, "__file__", "")).resolve()
