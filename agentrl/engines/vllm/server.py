"""A vLLM server's process: one that AgentRL starts on this machine, or one that runs already."""

import os
import re
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agentrl.config.cluster import VISIBILITY
from agentrl.engines.vllm.launch import EXTENSION_FOLDER, Launch
from agentrl.engines.vllm.standalone.agentrl_guard import KEY_VARIABLE
from agentrl.errors import InputError
from agentrl.processes import INTERFACE_VARIABLES, LOOPBACK, LOOPBACK_INTERFACE, Guarded, free_port


class Server(Protocol):
    """Its calls block, briefly."""

    @property
    def key(self) -> str | None:
        """What it wants on every request."""

    def start(self) -> str:
        """Returns its URL, before it answers there. Whatever was left of it is stopped first."""

    def death(self) -> str | None:
        """Why it ended, if it has."""

    def stop(self) -> None: ...


@dataclass(frozen=True)
class AttachedServer:
    url: str
    key: None = None

    def start(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1")

    def death(self) -> None:
        pass

    def stop(self) -> None:
        pass


class LocalServer:
    def __init__(self, launch: Launch, devices: Sequence[str], log: Path, host: str = LOOPBACK):
        self._launch, self._log, self._host = launch, log, host
        own = {name: os.environ[name] for name in launch.yielding if name in os.environ}
        self.key = secrets.token_urlsafe(24)
        self._variables = launch.variables | own | {KEY_VARIABLE: self.key}
        if launch.device != "cpu":
            self._variables[VISIBILITY[launch.device]] = ",".join(devices)
        if host == LOOPBACK:
            for name in INTERFACE_VARIABLES:
                self._variables.setdefault(name, LOOPBACK_INTERFACE)
        python = shutil.which(launch.command[0])
        if python is None:
            raise InputError(
                f"engine.python: there is no program {launch.command[0]}. "
                "Name a Python that has vLLM. For a CPU, `make vllm-cpu` builds one."
            )
        for name, first in {"PYTHONPATH": EXTENSION_FOLDER, "PATH": Path(python).parent}.items():
            rest = self._variables.get(name, os.environ.get(name))
            self._variables[name] = os.pathsep.join(filter(None, [str(first), rest]))
        self._process: Guarded | None = None

    def start(self) -> str:
        self.stop()
        port = free_port()
        command = [*self._launch.seeded().command, "--host", self._host, "--port", str(port)]
        command += ["--middleware", "agentrl_guard.Guard"]
        self._process = Guarded(command, self._variables, self._log)
        return f"http://{self._host}:{port}"

    def death(self) -> str | None:
        if self._process is None or self._process.running:
            return None
        lines = self._process.output()
        errors = dict.fromkeys(m[0] for line in lines if (m := re.search(r"\w*[Ee]rror\b.*", line)))
        return "\n".join([f"Its log is {self._log}.", *(list(errors)[-4:] or lines[-4:])])

    def stop(self) -> None:
        if self._process is not None:
            self._process.stop()
