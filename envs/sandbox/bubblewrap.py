"""A sandbox of Linux namespaces. Its files are in memory, so no kill can leave any behind."""

import asyncio
import json
import os
import platform
import re
import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from agentrl import InputError

from .interface import Result, Sandbox, SandboxError, SandboxOptions
from .seccomp import MACHINES, seccomp_filter

_SUPERVISOR = Path(__file__).with_name("supervisor.py").read_text()
_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
# Not all of /usr, since an image often keeps its project in /usr/src.
_SYSTEM = (
    *(f"{prefix}/{part}" for prefix in ("", "/usr", "/usr/local") for part in _PARTS),
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
NOBODY = 65534
_CLOSING_SECONDS = 5
_NEEDS = (
    "It needs Linux 5.14 on x86-64 or ARM64, with user namespaces allowed, bubblewrap 0.8 and "
    "Python 3.9, or newer ones: `apt install bubblewrap python3`. For other isolation, set the "
    "option sandbox.backend."
)


class Bubblewrap(Sandbox):
    """The default sandbox, made of Linux namespaces, resource limits and a seccomp filter."""

    def __init__(self, options: SandboxOptions) -> None:
        super().__init__(options)
        _refuse_unless_it_starts(options)
        self._started: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._is_closed = False

    async def run(
        self, command: Sequence[str], stdin: str = "", seconds: float | None = None
    ) -> Result:
        if isinstance(command, str) or not command:
            raise ValueError(f"a command is a list of words, such as ['ls', '-l']; got {command!r}")
        if self._is_closed:
            raise SandboxError("the sandbox is closed")
        seconds = self.options.seconds if seconds is None else seconds
        asked = {"command": list(command), "stdin": stdin, "seconds": seconds}
        request = json.dumps(asked).encode() + b"\n"
        process, control = self._started = self._started or _start(self.options)
        loop, reply = asyncio.get_running_loop(), bytearray()
        ours, theirs = socket.socketpair()
        with ours, suppress(ConnectionError):
            with theirs:
                socket.send_fds(control, [b"."], [theirs.fileno()])
            ours.setblocking(False)
            await loop.sock_sendall(ours, request)
            while not reply.endswith(b"\n") and (data := await loop.sock_recv(ours, 2**16)):
                reply += data
        if self._is_closed:
            raise SandboxError("the sandbox was closed during a command")
        if not reply.endswith(b"\n"):
            self._is_closed = True
            cause = await _stop(process, control)
            raise SandboxError(f"the sandbox ended during a command: {cause}")
        return Result(**json.loads(reply))

    async def close(self) -> None:
        self._is_closed = True
        if self._started:
            await _stop(*self._started)
            self._started = None


async def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> str:
    """Returns its last words. It ends only after every process inside has."""
    if control.fileno() != -1:
        control.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold a copy
        control.close()
    loop = asyncio.get_running_loop()
    due = loop.time() + _CLOSING_SECONDS
    while process.poll() is None:
        if loop.time() > due:
            process.kill()
        await asyncio.sleep(0.002)
    assert process.stderr is not None
    said = b""
    if not process.stderr.closed:
        with process.stderr as errors:
            os.set_blocking(errors.fileno(), False)
            said = errors.read() or b""
    return said.decode(errors="replace").strip() or f"status {process.returncode}"


@cache
def _refuse_unless_it_starts(options: SandboxOptions) -> None:
    # Before Linux 5.14, the cap on processes would count all of the user's, in any sandbox or none.
    release = [int(number) for number in re.findall(r"\d+", platform.release())[:2]]
    if platform.system() != "Linux" or platform.machine() not in MACHINES or release < [5, 14]:
        cause = f"this is {platform.system()} {platform.release()} on {platform.machine()}"
    else:
        try:
            process, control = _start(options)
        except FileNotFoundError as error:
            cause = f"{error.filename} is not installed"
        else:
            control.close()
            cause = process.communicate()[1].decode(errors="replace").strip()
            if process.returncode == 0:
                return
            if options.folders and os.geteuid() == 0:
                cause += " (under root, the user `nobody` must be able to read sandbox.folders)"
    raise InputError(f"A model's code runs only in a sandbox, and none starts: {cause}. {_NEEDS}")


def _start(options: SandboxOptions) -> tuple[subprocess.Popen[bytes], socket.socket]:
    command = [_program("bwrap")]
    if os.geteuid() == 0:  # root is exempt from the cap on processes, and owns the system's files
        ids = (f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
        command = [_program("setpriv"), *ids, *command]
    caps = {
        "memory": options.memory_mib * 2**20,
        "processes": options.processes,
        "output": options.output_kib * 2**10,
    }
    supervisor = ["python3", "-I", "-S", "-c", _SUPERVISOR, json.dumps(caps)]
    control, theirs = socket.socketpair()
    with theirs, os.fdopen(os.memfd_create("seccomp"), "w+b") as rules:
        rules.write(seccomp_filter(platform.machine()))
        rules.seek(0)
        process = subprocess.Popen(
            [*command, *_isolation(options), "--seccomp", str(rules.fileno()), "--", *supervisor],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[rules.fileno()],
            cwd="/",
            env={},
            start_new_session=True,  # it has no terminal, and Ctrl-C is for the run to handle
        )
    return process, control


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise FileNotFoundError(0, "not on the PATH", name)
    return path


def _isolation(options: SandboxOptions) -> list[str]:
    folders = options.folders
    variables = {
        "PATH": ":".join(
            [*(f"{folder}/bin" for folder in folders), "/usr/local/bin:/usr/bin:/bin"]
        ),
        "HOME": "/work",
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",  # so that a replayed episode prints its sets in the same order
        "OMP_NUM_THREADS": "1",  # a thread for each core would pass the cap on processes
    }
    flags = ["--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent"]
    flags += ["--as-pid-1", "--hostname", "sandbox", "--uid", "1000", "--gid", "1000"]
    flags += ["--proc", "/proc", "--dev", "/dev"]
    for place in _SYSTEM:
        flags += ["--ro-bind-try", place, place]
    for place in ("/work", "/tmp", "/dev/shm"):
        flags += ["--size", str(options.files_mib * 2**20), "--tmpfs", place]
    for folder in folders:
        flags += ["--ro-bind", str(folder), str(folder)]
    for name, value in variables.items():
        flags += ["--setenv", name, value]
    return [*flags, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/work"]
