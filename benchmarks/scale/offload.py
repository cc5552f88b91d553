"""Counted: what offload and parking copy between a device and the host.

The optimizer and the parking are the real ones, on the first rank's shards on the meta device.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.model import decoder
from agentrl.model.building import Build
from agentrl.model.devices.parking import Parking
from agentrl.model.families import family_of
from agentrl.model.hf.files import ModelFiles
from agentrl.model.kernels.selection import Kernels
from agentrl.model.parallel import Mesh, local
from agentrl.trainer.optimizer import Optimizer
from benchmarks.model_shapes import config_of

aten = torch.ops.aten


class Copies(NamedTuple):
    blocking: int = 0
    """Copies that stop the host, reads of a number, and waits for the device."""
    queued: int = 0
    """Copies that do not, which takes pinned memory."""
    pinned_bytes: int = 0
    pageable_bytes: int = 0


class OffloadCounts(NamedTuple):
    optimizer: Copies
    """In one optimizer step."""
    parking: Copies
    """In a training step: the trainer makes way for the engine, and the reference is fetched."""


def count_offload(recipe: Recipe) -> OffloadCounts:
    trainer, family = recipe.trainer, family_of(config_of(recipe.model.path))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=trainer.parallel.ranks)
    try:
        kernels = Kernels(adamw=trainer.kernels.adamw, pinned_memory=trainer.kernels.pinned_memory)
        build = Build(2, device=torch.device("meta"), kernels=kernels, mesh=Mesh(trainer.parallel))
        with patch.multiple(
            decoder, stored_shapes=lambda _: {}, load_weights=lambda *_, **__: None
        ):
            model = decoder.Decoder(ModelFiles(Path(), family, None, frozenset()), build)
        weights = list[Tensor](model.weights().values())
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        with (link := Link()):
            optimizer = Optimizer(model, trainer)
        moments = [local(each) for name, each in optimizer.state().items() if "exp_avg" in name]
        is_colocated = place(recipe, "npu").colocated
        parked: list[list[Tensor]] = [weights, moments] if is_colocated else []
        if recipe.loss.kl and (is_colocated or trainer.offload.reference):
            parked.append(weights)  # the reference's are of the same shapes
        parkings = [Parking(map(local, tensors), build) for tensors in parked]

        def park_and_fetch() -> None:
            for parking in parkings:
                parking.park()
                parking.fetch()

        return OffloadCounts(link.count(lambda: optimizer.step(1.0)), link.count(park_and_fetch))
    finally:
        dist.destroy_process_group()


class Link(TorchDispatchMode):
    """Between the host and the meta device. The host's blocks are reserved, and never touched."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts, self._pinned = Counter[str](), set[int]()

    def count(self, work: Callable[[], object]) -> Copies:
        self._counts.clear()
        device = SimpleNamespace(synchronize=lambda _: self._block(None), empty_cache=lambda: None)
        tensor = torch.tensor
        with (
            patch.object(torch, "get_device_module", lambda _: device),
            # These two do not reach the dispatcher from the meta device.
            patch.object(Tensor, "tolist", lambda each: self._block([1.0] * len(each))),
            patch.object(torch, "tensor", lambda *args, **kw: self._block(tensor(*args, **kw))),
            self,
        ):
            work()
        return Copies(**self._counts)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("pin_memory"):
            block = func(*args, **kwargs | {"pin_memory": False})
            self._pinned.add(block.untyped_storage().data_ptr())
            return block
        if func is aten.zero_.default:
            return args[0]
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return self._block(1.0)
        if func is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            target = torch.empty_like(args[0], device=kwargs["device"])
            return self._copy(target, args[0], kwargs.get("non_blocking", False))
        if func is aten.copy_.default and args[0].device != args[1].device:
            return self._copy(*args)
        return func(*args, **kwargs)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        on_host = source if target.is_meta else target
        is_pinned = on_host.untyped_storage().data_ptr() in self._pinned
        self._counts["queued" if non_blocking and is_pinned else "blocking"] += 1
        self._counts["pinned_bytes" if is_pinned else "pageable_bytes"] += on_host.nbytes
        return target

    def _block(self, result: Any) -> Any:
        self._counts["blocking"] += 1
        return result
