"""`run.json`: what a run was made from, and what has changed on its way."""

import json
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from agentrl.errors import InputError, describe
from agentrl.store import atomic

FORMAT = 1
_PACKAGES = ("agentrl", "torch", "torch-npu", "torchtitan", "transformers", "tokenizers")


def installed_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


class ForkParent(BaseModel):
    run: str
    step: int


class HistoryEntry(BaseModel):
    """A start of the run at which something was new."""

    step: int
    """The last one before it."""
    versions: dict[str, str] = Field(default_factory=installed_versions)
    changes: dict[str, tuple[Any, Any]] = {}
    """Keys of the recipe and inputs, with what they were and what they became."""
    dropped_steps: int = 0
    """Those after `step` that had been logged, and are played again."""


class Lineage(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    command: str
    task_order: int = 1
    """The rules by which it picks tasks: under 1, none are held out."""
    steps: int | None = None
    """Its length when it last started."""
    awaits_checkpoint: bool = False
    """Whether it is known never to have had one."""
    parent: ForkParent | None = None
    inputs: dict[str, str] = {}
    """A hash of what each of these recipe keys names."""
    outputs: list[str] = []
    """Keys that name a file which the run itself changes."""
    held_out: dict[str, list[int]] = {}
    """The questions of tasks.train that are kept for evaluation, by member of the mix."""
    history: list[HistoryEntry] = []
    summaries: list[dict[str, Any]] = []
    """From each time that it had finished, before it went on."""

    @property
    def first_step(self) -> int:
        """That of the weights which it began with."""
        return self.parent.step if self.parent else 0

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if (fields := json.loads(path.read_bytes()))["format"] <= FORMAT:
                return cls.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read {path}. {describe(error)}") from error
        raise InputError(f"{path.parent} has run format {fields['format']}. Upgrade AgentRL.")

    def write(self, path: Path) -> None:
        atomic.write_text(path, json.dumps(self.model_dump(), indent=2) + "\n")
