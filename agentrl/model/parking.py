"""Moving tensors' memory to the host and back, without anyone's reference to them changing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from agentrl.model.devices import release_cached_memory
from agentrl.model.parallel import local


class Parking:
    """While they are parked, the tensors must not be touched."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        storages = (local(t).untyped_storage() for t in tensors if t.device.type == device.type)
        self._storages = list({id(storage): storage for storage in storages}.values())
        self._device = device
        self._on_host: list[Tensor] = []

    def park(self) -> None:
        if self._on_host:
            return
        for storage in self._storages:
            self._on_host.append(self._bytes(storage).to("cpu", copy=True))
            storage.resize_(0)
        release_cached_memory(self._device)

    def fetch(self) -> None:
        while self._on_host:
            storage, saved = self._storages[len(self._on_host) - 1], self._on_host[-1]
            storage.resize_(len(saved))
            self._bytes(storage).copy_(self._on_host.pop())

    def _bytes(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
