"""Joining a Ray cluster, or starting one for this machine that stays on loopback."""

import atexit
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.errors import InputError, RunError, describe
from agentrl.processes import INTERFACE_VARIABLES, LOOPBACK, LOOPBACK_INTERFACE, Guarded, free_port

_START_SECONDS = 120
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
# Ray's own would print a stack for SIGTERM, which a run answers by saving.
_OUR_SIGNALS = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
# Otherwise Ray replaces 127.0.0.1 with the machine's address. It is read when Ray is imported.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def start_node(
    folder: Path,
    options: Mapping[str, object],
    name: str = "head",
    ray: str = "ray.scripts.scripts",
) -> Guarded:
    """A node that reaches nothing but this machine: `python -m {ray} start {options}`."""
    # Even with statistics off, Ray asks cloud metadata addresses who it is unless it finds this
    # file at home, and it posts a report saying that they are off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        **_QUIET,
        **_ON_LOOPBACK,
        "HOME": str(folder),
        "AGENTRL_HOME": str(Path.home()),  # for our actors, whose model cache is there
        "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
        "RAY_TMPDIR": str(folder),
        **{name: os.environ.get(name, LOOPBACK_INTERFACE) for name in INTERFACE_VARIABLES},
    }
    fixed = {
        "node-ip-address": LOOPBACK,
        "dashboard-agent-listen-port": 0,
        "min-worker-port": 0,
        "max-worker-port": 0,
        "include-log-monitor": False,
    }
    flags = [
        f"--{key}" if value is None else f"--{key}={value}"
        for key, value in {**fixed, **options}.items()
    ]
    command = [sys.executable, "-m", ray, "start", "--block", *flags]
    node = Guarded(command, variables | {"PYTHONUNBUFFERED": "1"}, folder / f"{name}.log")
    deadline = time.monotonic() + _START_SECONDS
    while not any("Ray runtime started" in line for line in node.output()):
        if not node.running or time.monotonic() > deadline:
            node.stop()
            raise RunError("\n".join(["Ray did not start:", *node.output()[-8:]]))
        time.sleep(0.1)
    return node


def start_head(folder: Path, options: Mapping[str, object]) -> tuple[Guarded, str]:
    # Keeps this machine's other users out. Ray reads it once, so it stays set.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    port = free_port()
    head = {
        "head": None,
        "port": port,
        "ray-client-server-port": free_port(),  # its fixed default would clash with another run's
        "include-dashboard": False,
        "no-monitor": None,
        "disable-usage-stats": None,
    }
    return start_node(folder, head | dict(options)), f"{LOOPBACK}:{port}"


class _Connection:
    """One for the process, since Ray has one. The environment and the model may both ask for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users, self._is_ours = 0, False
        self._head: Guarded | None = None
        self._folder: Path | None = None

    @contextmanager
    def __call__(self, recipe: Recipe) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._open(recipe)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._close()

    def _open(self, recipe: Recipe) -> None:
        address, options = recipe.cluster.address, {}
        os.environ.update(_QUIET | _OUR_SIGNALS)
        if address is None or address.startswith((f"{LOOPBACK}:", "localhost:")):
            os.environ.update(_ON_LOOPBACK)
            options["_node_ip_address"] = LOOPBACK
        ray: Any = __import__("ray")
        if ray.is_initialized():  # by the program that called us
            return
        if address is None:
            _require_interface_for_broadcasts(recipe)
            # Short, since Ray puts sockets in it, and their paths have a limit.
            self._folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
            atexit.register(self._close)
            # A CPU stands for a device of the placement, and there may be more of those than cores.
            cpus = max(place(recipe, "cpu").devices, 2)
            self._head, address = start_head(self._folder, {"num-cpus": cpus})
        elif address != "auto":
            _require_listener(address)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except ConnectionError as error:
            raise RunError(f"cluster.address: no Ray at {address}. {describe(error)}") from error
        self._is_ours = True

    def _close(self) -> None:
        if self._is_ours:
            sys.modules["ray"].shutdown()
        if self._head is not None:
            self._head.stop()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._is_ours, self._head, self._folder = False, None, None


def _require_interface_for_broadcasts(recipe: Recipe) -> None:
    if not recipe.engine.broadcasts_to_other_hosts:
        return
    from agentrl.model.devices.backend import BACKENDS, find_device

    variable = f"{BACKENDS[find_device(recipe.cluster.device)].upper()}_SOCKET_IFNAME"
    if variable not in os.environ:
        raise InputError(
            "The ranks stay on loopback, where the servers of engine.urls cannot reach them. For a "
            f"broadcast, name a network card in {variable}."
        )


def _require_listener(address: str) -> None:
    """Ray itself would retry for a quarter of an hour."""
    host, _, port = address.rpartition(":")
    with suppress(OSError, ValueError, OverflowError):
        socket.create_connection((host, int(port)), timeout=10).close()
        return
    raise RunError(f"cluster.address: nothing answers at {address}. Is `ray start --head` running?")


connected = _Connection()
