"""What a sandbox is, whatever isolates it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, DirectoryPath, Field, ImportString, model_validator


class SandboxError(RuntimeError):
    """The sandbox itself failed. What a command does wrong is in its `Result`."""


@dataclass(frozen=True)
class Result:
    status: int
    """As in a shell: 128 + n after signal n."""
    stdout: str
    stderr: str
    limit: Literal["time", "memory", "output"] | None = None
    """The cap that stopped it."""

    @property
    def ok(self) -> bool:
        return self.status == 0 and self.limit is None


class Sandbox(ABC):
    """One episode's files, and commands on them. It holds nothing before the first `run`."""

    def __init__(self, options: "SandboxOptions") -> None:
        """Raises `agentrl.InputError` if this machine cannot isolate."""
        self.options = options

    @abstractmethod
    async def run(self, command: Sequence[str], stdin: str = "") -> Result:
        """Its files stay for the next command. Its processes end with it, or if it is cancelled."""

    @abstractmethod
    async def close(self) -> None:
        """Leaves no process and no file. It may be called twice."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class SandboxOptions(BaseModel):
    """An environment's `sandbox` option."""

    model_config = ConfigDict(frozen=True)

    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 5
    memory_mib: Annotated[int, Field(ge=32, le=2**24)] = 1024
    processes: Annotated[int, Field(ge=1, le=2**16)] = 32
    output_kib: Annotated[int, Field(ge=1, le=2**16)] = 1024
    files_mib: Annotated[int, Field(ge=1, le=2**24)] = 64
    folders: tuple[DirectoryPath, ...] = ()
    """Shown read-only, each with its `bin` first on the PATH."""
    backend: ImportString[type[Sandbox]] = Field(
        default="agentrl_envs.sandbox:Bubblewrap", validate_default=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        if isinstance(given, dict) and (unknown := given.keys() - cls.model_fields.keys()):
            raise ValueError(
                f"it has no '{min(unknown)}'. Choose from: {', '.join(cls.model_fields)}"
            )
        return given

    def make(self) -> Sandbox:
        return self.backend(self)
