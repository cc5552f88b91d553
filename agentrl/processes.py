"""Programs that must not outlive us, however we end.

Each runs under this file as a guard, which ends it and all its descendants once our pipe closes.
"""

import ctypes
import os
import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
"""Where these are unset, collectives listen on a network card, without any authentication."""
_GRACE_SECONDS = 2
_PR_SET_CHILD_SUBREAPER = 36


class Guarded:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._start = output.tell()
            self._guard = subprocess.Popen(
                [sys.executable, "-P", __file__, *command],
                env=os.environ | dict(variables),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for us, so that we can save first
            )

    @property
    def running(self) -> bool:
        return self._guard.poll() is None

    def output(self) -> list[str]:
        with self.log.open("rb") as file:
            file.seek(max(self._start, self.log.stat().st_size - 2**16))
            return file.read().decode(errors="replace").splitlines()

    def stop(self) -> None:
        assert self._guard.stdin is not None
        self._guard.stdin.close()
        self._guard.wait()


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def address_towards(host: str) -> str:
    """This machine's address, as `host` would see it. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def _guard(command: list[str]) -> int:
    if sys.platform == "linux":  # orphans become our children, so they can still be found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"Error: cannot start {command[0]}: {error.strerror}")
        return 1
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    rounds = 0
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                if rounds == 0:
                    process.terminate()
                # Python's tracker removes what the others leave in /dev/shm, once they are gone.
                elif rounds > 1 or "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        psutil.wait_procs(descendants, _GRACE_SECONDS)
        rounds += 1
    return child.wait()


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[1:]))
