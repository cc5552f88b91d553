"""Bytes from a rank to workers on its machine, through a buffer that all of them map.

The buffer is device memory, passed as a handle, or host memory without a name, passed as a file
descriptor. Neither is in /dev/shm, and both end with their last process. A socket tells whose
turn it is, and closes when either side dies.
"""

import json
import mmap
import os
import socket
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

_SLOTS = 2  # one is filled while the other is read
_DONE = b"."
_MESSAGE_BYTES = 2**13


class Listener:
    """Its address is no file, and any user can connect to it. So a worker must know the secret."""

    def __init__(self) -> None:
        self.address = f"\0agentrl-{uuid.uuid4().hex}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(self.address)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)

    def close_and_admit(self, secret: str, seconds: float) -> list[tuple[int, socket.socket]]:
        """Those that have connected by now, each with its number in its server."""
        admitted = []
        with self._socket, suppress(BlockingIOError):
            while True:
                pipe, given = self._socket.accept()[0], b""
                with suppress(OSError):
                    given = pipe.recv(_MESSAGE_BYTES, socket.MSG_DONTWAIT)
                known, _, worker = given.partition(b" ")
                if known == secret.encode():
                    pipe.settimeout(seconds)
                    admitted.append((int(worker), pipe))
                else:
                    pipe.close()
        return admitted


def connect(address: str, secret: str, worker: int, seconds: float) -> socket.socket:
    pipe = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    pipe.settimeout(seconds)
    pipe.connect(address)
    pipe.send(f"{secret} {worker}".encode())
    return pipe


class HostBuffer:
    def __init__(self, slot_bytes: int) -> None:
        self._file = open(os.memfd_create("agentrl-weights"), "r+b", 0)  # noqa: SIM115, PTH123
        self._file.truncate(_SLOTS * slot_bytes)
        self.slots = _mapped(self._file.fileno())

    def offer(self, pipe: socket.socket) -> None:
        socket.send_fds(pipe, [b"null"], [self._file.fileno()])

    def close(self) -> None:
        self._file.close()


class DeviceBuffer:
    def __init__(self, slot_bytes: int, device: torch.device) -> None:
        self.slots = torch.empty(_SLOTS, slot_bytes, dtype=torch.uint8, device=device)

    def offer(self, pipe: socket.socket) -> None:
        fields = handle_of(self.slots)
        pipe.send(json.dumps([f.hex() if isinstance(f, bytes) else f for f in fields]).encode())


def handle_of(tensor: Tensor) -> list[Any]:
    kind, storage = tensor.device.type, tensor.untyped_storage()
    _, handle, size, offset, counters, counter, event, _ = getattr(storage, f"_share_{kind}_")()
    # The socket tells when to read, and when reading is over. So the reader gets no event to wait
    # for and no counter, by which torch would keep the memory for ever if the reader died.
    getattr(torch.UntypedStorage, f"_release_ipc_counter_{kind}")(counters, counter)
    remove_when_we_end(f"/dev/shm{counters.decode()}")
    return [handle, size, offset, counters + b"-absent", counter, event, False]


def open_handle(fields: list[Any], device: torch.device) -> Tensor:
    """The device has another number here than in the rank's process."""
    storage = getattr(torch.UntypedStorage, f"_new_shared_{device.type}")(device.index, *fields)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


@cache
def remove_when_we_end(path: str) -> subprocess.Popen[bytes]:
    """torch counts a handle's readers in a small file, which a killed process would leave."""
    ending, _open_for_life = os.pipe()
    script = 'trap "" TERM; read -r nothing; rm -f -- "$0"'
    with open(ending, "rb") as stdin:  # noqa: PTH123
        return subprocess.Popen(["sh", "-c", script, path], stdin=stdin, start_new_session=True)


class Writer:
    """For one sync. A pipe that fails is closed, and the others go on."""

    def __init__(self, buffer: HostBuffer | DeviceBuffer) -> None:
        self.pipes: list[socket.socket] = []
        self._buffer, self._written = buffer, 0

    def add(self, pipe: socket.socket) -> str | None:
        """Returns why the buffer cannot be shared with that worker, if so."""
        with _closed_on_failure(pipe):
            try:
                self._buffer.offer(pipe)
            except RuntimeError as error:
                return str(error)
            if (answer := _next(pipe)) != _DONE:
                return answer.decode(errors="replace")
            self.pipes.append(pipe)
        return None

    def write(self, flat: Tensor) -> None:
        slots = self._buffer.slots
        for part in flat.view(torch.uint8).split(slots.shape[1]) if self.pipes else ():
            if self._written >= _SLOTS:
                self._wait()
            _copy(slots[self._written % _SLOTS, : len(part)], part)
            self._written += 1
            for pipe in self.pipes:
                with _closed_on_failure(pipe):
                    pipe.send(_DONE)

    def finish(self) -> None:
        """Afterwards no worker reads the buffer."""
        for _ in range(min(self._written, _SLOTS)):
            self._wait()

    def _wait(self) -> None:
        for pipe in self.pipes:
            with _closed_on_failure(pipe):
                _next(pipe)


class Reader:
    """For one sync."""

    def __init__(self, pipe: socket.socket, device: torch.device) -> None:
        self._pipe, self._read = pipe, 0
        while True:
            offer, files, *_ = socket.recv_fds(pipe, _MESSAGE_BYTES, 1)
            if files:
                with open(files[0], "rb") as file:  # noqa: PTH123
                    self._slots = _mapped(file.fileno())
                break
            fields = [bytes.fromhex(f) if isinstance(f, str) else f for f in json.loads(_of(offer))]
            try:
                self._slots = open_handle(fields, device).view(_SLOTS, -1)
                break
            except RuntimeError as error:  # the rank then offers host memory
                pipe.send(f"{error!r:.500}".encode())
        pipe.send(_DONE)

    def read_into(self, flat: Tensor) -> None:
        """A copy, since vLLM keeps a layer's tensors until it has them all."""
        for part in flat.view(torch.uint8).split(self._slots.shape[1]):
            _next(self._pipe)
            _copy(part, self._slots[self._read % _SLOTS, : len(part)])
            self._read += 1
            self._pipe.send(_DONE)


def _mapped(descriptor: int) -> Tensor:
    memory = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(memory, dtype=torch.uint8).view(_SLOTS, -1)


def _copy(target: Tensor, source: Tensor) -> None:
    """It is over on return, so that the other process may be told."""
    target.copy_(source)
    torch.get_device_module(target.device.type).synchronize(target.device)


def _next(pipe: socket.socket) -> bytes:
    return _of(pipe.recv(_MESSAGE_BYTES))


def _of(message: bytes) -> bytes:
    if not message:
        raise ConnectionError("the other end of the shared memory has left")
    return message


@contextmanager
def _closed_on_failure(pipe: socket.socket) -> Iterator[None]:
    """The engine's side finds out what happened."""
    try:
        yield
    except OSError:
        pipe.close()
