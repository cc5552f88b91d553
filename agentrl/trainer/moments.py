"""AdamW's two moments for each weight: beside it, or on the host in a few pinned blocks."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from agentrl.model.building import Build
from agentrl.model.devices.backend import wait_for
from agentrl.model.devices.pinned import Block, host_blocks
from agentrl.model.parallel import local


class Moments:
    def __init__(self, weights: Mapping[str, Tensor], build: Build, on_host: bool) -> None:
        device = build.device
        self._weights, self._names, self._device = weights, list(weights), device
        self._blocks: list[tuple[Block, Tensor]] = []
        self.by_name: dict[str, list[Tensor]] = {}
        """Each is sharded as its weight is."""
        if on_host and all(weight.device == device for weight in weights.values()):
            sizes = [2 * local(weight).nbytes for weight in weights.values()]
            self._blocks = host_blocks(sizes, build.pins_memory)
            for block, memory in self._blocks:
                for name, shards in self._pieces(block, memory.zero_()).items():
                    self.by_name[name] = [_sharded_as(weights[name], each) for each in shards]
        else:
            for name, weight in weights.items():
                self.by_name[name] = [torch.zeros_like(weight.detach()) for _ in range(2)]

    def update(self, change: Callable[[dict[str, list[Tensor]]], None]) -> None:
        """`change` is given this rank's shards, where their weights are, some or all at a time."""
        if not self._blocks:
            return change({name: list(map(local, pair)) for name, pair in self.by_name.items()})
        for block, memory in self._blocks:
            fetched = memory.to(self._device, non_blocking=True, copy=True)
            change(self._pieces(block, fetched))
            memory.copy_(fetched, non_blocking=True)
            del fetched  # or two would be held at once
        wait_for(self._device)

    def _pieces(self, block: Block, memory: Tensor) -> dict[str, list[Tensor]]:
        pieces = {}
        for number, place in block.places.items():
            shard = local(self._weights[name := self._names[number]])
            pieces[name] = list(memory[place].view(shard.dtype).view(2, *shard.shape))
        return pieces


def _sharded_as(weight: Tensor, shard: Tensor) -> Tensor:
    # `from_local` would move it to the device.
    return (
        DTensor(shard, weight._spec, requires_grad=False) if isinstance(weight, DTensor) else shard
    )
