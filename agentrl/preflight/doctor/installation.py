"""What `probe.py` found in one Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentrl.config.engine import EngineConfig
from agentrl.preflight.doctor import probe
from agentrl.preflight.doctor.child_checks import Answer, ask, ask_this_python


@dataclass(frozen=True)
class Installation:
    who: str
    versions: Mapping[str, str] = field(default_factory=dict)
    python: str | None = None
    glibc: str = ""
    triton_is_overwritten: bool = False
    pins: Sequence[str] = ()
    """vllm-ascend's requirements."""
    cuda: str | None = None
    cann: str = ""
    npus: int | None = None
    built_for: str | None = None
    chip: int | None = None
    loading: str | None = None
    """The last thing that it tried to load."""
    error: str | None = None

    def listed(self, *names: str) -> str:
        return ", ".join(f"{name} {self.versions[name]}" for name in names if name in self.versions)


def this_python() -> Installation:
    return _read("This Python", ask_this_python("-c", _source()))


def engines_python(engine: EngineConfig) -> Installation:
    assert engine.python is not None
    command = [str(Path(engine.python).expanduser()), "-c", _source()]
    variables = {name: str(value) for name, value in engine.variables.items()}
    return _read("engine.python", ask(command, variables))


def _source() -> str:
    # Run as a file, it would have its neighbours hide modules of the standard library.
    return Path(probe.__file__).read_text(encoding="utf-8")


def _read(who: str, answer: Answer) -> Installation:
    facts: dict[str, Any] = {"error": answer.death}
    for told in answer.told:
        facts |= told
    return Installation(who, **facts)
