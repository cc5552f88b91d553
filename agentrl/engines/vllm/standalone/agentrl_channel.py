"""Bytes from a rank to workers on other machines, by broadcast."""

import importlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed
from torch import Tensor

_C10D: Any = torch.distributed  # its classes depend on how torch was built
# A group reads these as it is made. By default its watchdog ends the process when a member is lost.
_SURVIVING = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "HCCL_ASYNC_ERROR_HANDLING": "0",
    "HCCL_BLOCKING_WAIT": "1",
}


class Channel:
    """A process group of one rank and one server's workers, apart from their own.

    Its calls raise RuntimeError if a member is gone, and it is of no use afterwards.
    """

    def __init__(
        self, store: Any, name: str, rank: int, size: int, device: torch.device, seconds: float
    ) -> None:
        store, self._patience = _C10D.PrefixStore(name, store), timedelta(seconds=seconds)
        self._work: Any = None
        self._group = _group(device.type, name, self._patience, store, rank, size)
        # NCCL and HCCL connect in the first broadcast, which waits for a lost member for ever.
        connected = Future[None]()
        threading.Thread(target=self._connect, args=(device, connected), daemon=True).start()
        with self._aborting():
            if not wait([connected], seconds).done:
                raise RuntimeError(f"A broadcast's members did not connect within {seconds:g} s.")
            connected.result()

    def start(self, flat: Tensor) -> None:
        """A broadcast from the rank."""
        with self._aborting():
            self._work = self._group.broadcast([flat])

    def wait(self) -> None:
        work, self._work = self._work, None
        with self._aborting():
            work.wait(self._patience)

    def _connect(self, device: torch.device, connected: Future[None]) -> None:
        try:
            torch.get_device_module(device.type).set_device(device)
            self._group.broadcast([torch.zeros(1, device=device)]).wait(self._patience)
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            with suppress(AttributeError, RuntimeError):  # not every back end can
                self._group.abort()
            raise


def _group(kind: str, name: str, patience: timedelta, *member: Any) -> Any:
    if kind == "cpu":
        return _C10D.ProcessGroupGloo(*member, patience)
    if kind == "npu":
        backend = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL
        options = backend.Options()
        options.group_id = name  # HCCL refuses a second communicator of one name
    else:
        backend, options = _C10D.ProcessGroupNCCL, _C10D.ProcessGroupNCCL.Options()
    options._timeout = 2 * patience  # so that we give up before its watchdog does
    with _variables(_SURVIVING):
        return backend(*member, options)


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
