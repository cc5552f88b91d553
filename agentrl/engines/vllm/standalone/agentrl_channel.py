"""Bytes from a rank to workers on other machines, by broadcast."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed
from torch import Tensor

_C10D: Any = torch.distributed  # its classes depend on how torch was built


class Channel:
    """A process group of one rank and one server's workers, apart from their own.

    Its calls raise RuntimeError if a member is gone, and it is of no use afterwards.
    """

    def __init__(self, store: Any, name: str, rank: int, size: int, kind: str, seconds: float):
        store, self._patience = _C10D.PrefixStore(name, store), timedelta(seconds=seconds)
        self._work: Any = None
        if kind == "cpu":
            self._group = _C10D.ProcessGroupGloo(store, rank, size, self._patience)
            return
        if kind == "npu":
            backend = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL
            options = backend.Options()
            options.group_id = name  # HCCL refuses a second communicator of one name
        else:
            backend, options = _C10D.ProcessGroupNCCL, _C10D.ProcessGroupNCCL.Options()
        options._timeout = 2 * self._patience  # its watchdog ends the process, so we give up first
        self._group = backend(store, rank, size, options)

    def start(self, flat: Tensor) -> None:
        """A broadcast from the rank."""
        with self._aborting():
            self._work = self._group.broadcast([flat])

    def wait(self) -> None:
        work, self._work = self._work, None
        with self._aborting():
            work.wait(self._patience)

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            with suppress(AttributeError, RuntimeError):  # not every back end can
                self._group.abort()
            raise
