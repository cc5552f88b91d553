"""Which versions are installed, here and in the engine's Python, and where they conflict."""

import json
import platform
import subprocess
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from agentrl.config.engine import EngineConfig

_OURS = ("agentrl", "torch", "torch-npu", "torchtitan", "transformers", "ray")
_ENGINES = ("vllm", "vllm-ascend", "torch", "torch-npu", "transformers")
_TESTED_VLLM = (0, 23)
_LIST = (
    "import json, importlib.metadata as m;"
    "print(json.dumps({d.name.lower().replace('_', '-'): d.version for d in m.distributions()}))"
)


class Check(NamedTuple):
    passed: bool
    text: str


def check_versions(engine: EngineConfig | None) -> Iterator[Check]:
    ours = {
        each.name.lower().replace("_", "-"): each.version
        for each in reversed(list(metadata.distributions()))  # the first on the path counts
    }
    yield Check(True, f"Python {platform.python_version()}, {_listed(ours, _OURS)}")
    for need in map(Requirement, metadata.requires("agentrl") or ()):
        found = ours.get(need.name)
        if need.marker is None and not (found and need.specifier.contains(found, True)):
            yield Check(False, f"AgentRL needs {need}, and this Python has {found or 'none'}.")
    yield from _same_release(ours, "torch", "torch-npu", "This Python")
    if engine is None or engine.python is None:
        return
    try:
        command = [str(Path(engine.python).expanduser()), "-c", _LIST]
        theirs = json.loads(subprocess.check_output(command, timeout=120))
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        yield Check(False, f"engine.python: {engine.python} does not run. {error}")
        return
    yield Check(True, f"engine.python: {_listed(theirs, _ENGINES)}")
    if "vllm" not in theirs or Version(theirs["vllm"]).release[:2] != _TESTED_VLLM:
        yield Check(False, "engine.python needs vLLM 0.23: other releases have other routes.")
    if "torch-npu" in ours and "vllm-ascend" not in theirs:
        yield Check(False, "engine.python has no vllm-ascend, and the trainer is on Ascend.")
    yield from _same_release(theirs, "torch", "torch-npu", "engine.python")
    yield from _same_release(theirs, "vllm", "vllm-ascend", "engine.python")


def _listed(versions: Mapping[str, str], names: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {versions[name]}" for name in names if name in versions)


def _same_release(versions: Mapping[str, str], host: str, plugin: str, who: str) -> Iterator[Check]:
    if host in versions and plugin in versions:
        first, second = (Version(versions[name]).release[:2] for name in (host, plugin))
        if first != second:
            found = _listed(versions, (host, plugin))
            yield Check(False, f"{who} has {found}. Both must be of one release.")
