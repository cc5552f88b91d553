"""Moving tensors' memory to the host and back, without anyone's reference to them changing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from agentrl.model.building import Build
from agentrl.model.devices.backend import release_cached_memory, wait_for
from agentrl.model.devices.pinned import host_blocks
from agentrl.model.parallel import local


class Parking:
    """While they are parked, the tensors must not be touched."""

    def __init__(self, tensors: Iterable[Tensor], build: Build) -> None:
        device = build.device
        storages = (local(t).untyped_storage() for t in tensors if t.device.type == device.type)
        self._storages = list({id(storage): storage for storage in storages}.values())
        self._device, self._pinned = device, build.pins_memory
        self._on_host: list[Tensor] = []
        self._is_parked = False

    def park(self) -> None:
        if self._is_parked:
            return
        self._on_host = self._on_host or self._host_memory()  # pinning is slow, so it is done once
        for storage, saved in zip(self._storages, self._on_host, strict=True):
            saved.copy_(self._bytes(storage), non_blocking=True)
        wait_for(self._device)
        self._is_parked = True
        for storage in self._storages:
            storage.resize_(0)
        release_cached_memory(self._device)

    def fetch(self) -> None:
        if not self._is_parked:
            return
        for storage, saved in zip(self._storages, self._on_host, strict=True):
            storage.resize_(len(saved))
            self._bytes(storage).copy_(saved, non_blocking=True)
        wait_for(self._device)  # FSDP reads them on streams of its own
        self._is_parked = False

    def _host_memory(self) -> list[Tensor]:
        blocks = host_blocks([storage.nbytes() for storage in self._storages], self._pinned)
        pieces = {n: memory[at] for block, memory in blocks for n, at in block.places.items()}
        return [pieces[number] for number in sorted(pieces)]

    def _bytes(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
