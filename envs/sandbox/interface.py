"""What a sandbox is, whatever isolates it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ImportString, model_validator


class SandboxError(RuntimeError):
    """The sandbox itself failed. What a command does wrong is in its `Result`."""


@dataclass(frozen=True)
class Result:
    """How a command ended, and what it printed."""

    status: int
    """The exit status, which is 128 + n after signal n, as in a shell."""
    stdout: str
    """What the command wrote to its standard output."""
    stderr: str
    """What the command wrote to its standard error."""
    limit: Literal["time", "memory", "output"] | None = None
    """The cap that stopped the command, if one did."""
    seconds: float = 0.0
    """The time that it used, counted as for its cap."""

    @property
    def ok(self) -> bool:
        """Whether it exited with 0, within every cap."""
        return self.status == 0 and self.limit is None


class Sandbox(ABC):
    """One episode's files, and commands on them. It holds nothing before the first `run`."""

    def __init__(self, options: "SandboxOptions") -> None:
        """Raises `agentrl.InputError` if this machine cannot isolate."""
        self.options = options

    @abstractmethod
    async def run(
        self, command: Sequence[str], stdin: str = "", seconds: float | None = None
    ) -> Result:
        """Runs a command. `seconds` replaces `options.seconds`, and may be infinite.

        Its files stay for the next command. Its processes end with it, or when it is cancelled.
        """

    @abstractmethod
    async def close(self) -> None:
        """Leaves no process and no file. It may be called twice."""

    def show(self, folder: Path) -> None:
        """Adds to `options.folders`. Call it before the first `run`."""
        self.options = self.options.model_copy(update={"folders": (*self.options.folders, folder)})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class TimeBudget:
    """Runs commands in a sandbox, with a cap on their time together as well as on each one's."""

    def __init__(self, sandbox: Sandbox, seconds: float) -> None:
        self._sandbox, self._left = sandbox, seconds

    async def run(self, command: Sequence[str], stdin: str = "") -> Result:
        """As `Sandbox.run`. Once the time is used up, a command is stopped before it starts."""
        if self._left <= 0:
            return Result(137, "", "", "time")
        seconds = min(self._left, self._sandbox.options.seconds)
        began, result = time.monotonic(), None
        try:
            result = await self._sandbox.run(command, stdin, seconds)
        finally:  # a command that is cancelled has used time too
            self._left -= result.seconds if result else time.monotonic() - began
        return result


def _existing_folder(path: Path) -> Path:
    if not (folder := path.expanduser().resolve()).is_dir():
        raise ValueError(f"there is no folder {folder}")
    return folder


class SandboxOptions(BaseModel):
    """An environment's `sandbox` option."""

    model_config = ConfigDict(frozen=True)

    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 5
    """The most time that a command may compute or sleep."""
    memory_mib: Annotated[int, Field(ge=32, le=2**24)] = 1024
    """The most memory for all processes together."""
    processes: Annotated[int, Field(ge=1, le=2**16)] = 32
    """The most processes and threads."""
    output_kib: Annotated[int, Field(ge=1, le=2**16)] = 1024
    """The most output of a command, on both streams together."""
    files_mib: Annotated[int, Field(ge=1, le=2**24)] = 64
    """The size of each of `/work`, `/tmp` and `/dev/shm`."""
    folders: tuple[Annotated[Path, AfterValidator(_existing_folder)], ...] = ()
    """More folders to show read-only, each with its `bin` first on the PATH."""
    backend: ImportString[type[Sandbox]] = Field(
        default="agentrl_envs.sandbox:Bubblewrap", validate_default=True
    )
    """The subclass of `Sandbox` that isolates, as `module:Class`."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        if isinstance(given, dict) and (unknown := given.keys() - cls.model_fields.keys()):
            raise ValueError(
                f"it has no '{min(unknown)}'. Choose from: {', '.join(cls.model_fields)}"
            )
        return given

    def make(self) -> Sandbox:
        """Returns a new, empty sandbox."""
        return self.backend(self)
