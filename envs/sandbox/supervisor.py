"""Process 1 of a sandbox: it runs one command at a time, within the caps.

Its standard input is a socket, which brings another socket for each command. Hanging up on that
ends the command, and hanging up on the first ends the sandbox. It runs in the sandbox's Python,
3.9 or newer, and imports little, since each episode pays for that.
"""

from __future__ import annotations

import ctypes
import json
import os
import resource
import select
import signal
import socket
import sys
import time

_TICK_SECONDS = 0.05
_MOST_STRETCH = 10
_OPEN_FILES = 256
_PR_SET_DUMPABLE = 4


class Meter:
    """What all of a command's processes use.

    Time passes while they compute or sleep, and hardly while they wait for a core. Otherwise a
    right program would lose its reward on a busy machine.
    """

    def __init__(self) -> None:
        self.seconds, self.memory = 0.0, 0
        self._read_at, self._computed = time.monotonic(), self._scan()[0]

    def update(self) -> None:
        if (passed := time.monotonic() - self._read_at) < _TICK_SECONDS:
            return
        computed, self.memory, wants_a_core = self._scan()
        waited = passed / _MOST_STRETCH if wants_a_core else passed
        self.seconds += max(computed - self._computed, waited)
        self._read_at, self._computed = self._read_at + passed, computed

    @staticmethod
    def _scan() -> tuple[float, int, bool]:
        ticks, pages, wants_a_core = 0, 0, False
        for pid in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    fields = file.read().rpartition(b")")[2].split()
            except (FileNotFoundError, ProcessLookupError):  # it has just ended
                continue
            ticks += sum(map(int, fields[13:15]))  # of the children that it has waited for
            if pid != "1":
                ticks, pages = ticks + sum(map(int, fields[11:13])), pages + int(fields[21])
                wants_a_core |= fields[0] == b"R"
        return ticks / os.sysconf("SC_CLK_TCK"), pages * resource.getpagesize(), wants_a_core


def rlimits(caps: dict[str, int]) -> dict[int, int]:
    return {
        resource.RLIMIT_NPROC: caps["processes"] + 1,  # the supervisor counts
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_DATA: caps["memory"],
    }


def become(command: list[str], streams: list[int], caps: dict[str, int]) -> None:
    """In the child. It never returns."""
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.setsid()
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        for kind, most in rlimits(caps).items():
            resource.setrlimit(kind, (most, most))
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        os.write(2, f"{command[0]}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(127)


class Command:
    def __init__(
        self, command: list[str], stdin: str, seconds: float, caps: dict[str, int]
    ) -> None:
        (their_in, self._stdin), (out, their_out), (err, their_err) = (os.pipe() for _ in range(3))
        self._seconds, self._caps, self._meter = seconds, caps, Meter()
        self._unsent = memoryview(stdin.encode(errors="replace"))
        self._output = {out: bytearray(), err: bytearray()}
        self._status: int | None = None
        self._pid = os.fork()
        if not self._pid:
            become(command, [their_in, their_out, their_err], caps)
        for stream in (their_in, their_out, their_err):
            os.close(stream)
        for stream in (self._stdin, out, err):  # a command can open the other end of its pipes
            os.set_blocking(stream, False)

    def finish(self, caller: int) -> dict[str, object]:
        limit = self._watch(caller)
        end_all()
        for stream, data in self._output.items():
            with open(stream, "rb") as rest:
                data += rest.read() or b""
        texts = (
            data[: self._caps["output"]].decode(errors="replace") for data in self._output.values()
        )
        status = -signal.SIGKILL if self._status is None else self._status
        return {
            "status": status if status >= 0 else 128 - status,
            "stdout": next(texts),
            "stderr": next(texts),
            "limit": "output" if self._said_too_much() else limit,
            "seconds": self._meter.seconds,
        }

    def _watch(self, caller: int) -> str | None:
        """Until it ends, passes a cap, or is no longer wanted."""
        ended = os.pidfd_open(self._pid)
        readers, writers = [caller, ended, *self._output], [self._stdin]
        hangups = select.poll()
        hangups.register(0, 0)  # the next command may be waiting there, so readable is not enough
        try:
            while self._status is None and not self._said_too_much() and not hangups.poll(0):
                self._meter.update()
                if self._meter.seconds > self._seconds:
                    return "time"
                if self._meter.memory > self._caps["memory"]:
                    return "memory"
                readable, writable, _ = select.select(readers, writers, [], _TICK_SECONDS)
                if caller in readable:
                    break
                if writable and not self._feed():
                    os.close(writers.pop())
                for stream in self._output.keys() & readable:
                    if not self._collect(stream):
                        readers.remove(stream)
                self._reap()
            return None
        finally:
            for stream in (ended, *writers):
                os.close(stream)

    def _feed(self) -> bool:
        """Whether there is more to send."""
        try:
            self._unsent = self._unsent[os.write(self._stdin, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            return False
        return bool(self._unsent)

    def _collect(self, stream: int) -> bool:
        """Whether more may come."""
        try:
            data = os.read(stream, 2**16)
        except BlockingIOError:
            return True
        self._output[stream] += data
        return bool(data)

    def _reap(self) -> None:
        """Orphans too, which would count against the cap on processes."""
        while self._status is None and (found := os.waitpid(-1, os.WNOHANG))[0]:
            if found[0] == self._pid and not os.WIFSTOPPED(found[1]):  # as under ptrace
                self._status = os.waitstatus_to_exitcode(found[1])

    def _said_too_much(self) -> bool:
        return sum(map(len, self._output.values())) > self._caps["output"]


def end_all() -> None:
    try:
        os.kill(-1, signal.SIGKILL)
        while True:
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        pass


def serve(caps: dict[str, int]) -> None:
    # Only as process 1 of its own namespace does `end_all` spare the rest of the machine.
    if os.getpid() != 1:
        sys.exit("The supervisor runs only inside a sandbox.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if any(0 <= resource.getrlimit(kind)[1] < most for kind, most in rlimits(caps).items()):
        sys.exit("sandbox.processes or sandbox.memory_mib is past this user's `ulimit`")
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # a machine that runs out of memory ends sandboxes before the trainer
    # Commands have the same user, and could otherwise open its memory and its sockets.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("The supervisor cannot protect itself.")
    control = socket.socket(fileno=0)
    while received := socket.recv_fds(control, 1, 1)[1]:
        os.set_inheritable(received[0], False)
        try:
            with socket.socket(fileno=received[0]) as caller, caller.makefile("rb") as lines:
                if (request := lines.readline()).endswith(b"\n"):
                    result = Command(**json.loads(request), caps=caps).finish(caller.fileno())
                    caller.sendall(json.dumps(result).encode() + b"\n")
        except ConnectionError:  # the call was cancelled
            pass


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
