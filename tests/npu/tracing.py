"""The real trainer as the first rank of a large recipe, on tensors that take no memory."""

import weakref
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from agentrl.model import decoder
from agentrl.model.hf.files import ModelFiles
from agentrl.model.kernels import ascend
from agentrl.model.kernels.selection import kernels_for
from agentrl.model.parallel import Mesh, local
from agentrl.trainer import head, rank


class Allocations(TorchDispatchMode):
    """The bytes that a device would hold, and the most that it has held."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = self.routed_tokens = 0
        self._sizes, self._on_host = {}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented  # DTensor then runs it on the shard, which comes here
        outputs = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.topk.default:
            self.routed_tokens = outputs[0].numel()
        for output in tree_leaves(outputs):
            # DTensor works out shapes on whole tensors, in a fake mode of its own making.
            if isinstance(output, FakeTensor) and not output.is_meta and not self.is_paused:
                self.measure(output.untyped_storage())
        return outputs

    is_paused = False

    def measure(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        size = 0 if key in self._on_host else storage.nbytes()
        self.held += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.held)

    def put_on_host(self, tensor):
        storage = local(tensor).untyped_storage()
        self._on_host.add(id(storage))
        self.measure(storage)

    def _free(self, key):
        self.held -= self._sizes.pop(key)
        self._on_host.discard(key)


def peak_bytes(setup, family, kind, groups):
    """Of an update on `groups`, with the kernels of that `kind` of device."""
    allocations, degrees = Allocations(), setup.trainer.parallel
    with ExitStack() as stack:
        mesh = Mesh()
        if setup.trainer.is_sharded:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=degrees.ranks)
            stack.callback(dist.destroy_process_group)
            mesh = Mesh(degrees)  # it reads its own tensors, so they must be real
        for target, name, value in _stand_ins(allocations, family, kind, mesh):
            stack.enter_context(patch.object(target, name, value))
        stack.callback(ascend._compressed_mask.cache_clear)  # or it would keep a fake one
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(allocations)
        own = rank.Rank(setup)
        family.parts(own.model.module).embedding.sparse = False  # which only a CPU has
        if setup.trainer.offload.optimizer:
            for name, tensor in own.trainer.optimizer.state().items():
                if name.startswith("exp_avg"):
                    allocations.put_on_host(tensor)
        allocations.peak = allocations.held
        counters = own.update(groups, 1.0).counters
    assert counters.updates and counters.micro_batches >= 2 * mesh.data_ranks
    return allocations.peak


def _stand_ins(allocations, family, kind, mesh):
    resize, chunk = torch.UntypedStorage.resize_, head.logits_per_chunk(kind)
    propagator = type(DTensor._op_dispatcher.sharding_propagator)
    propagate = propagator._propagate_tensor_meta_non_cached

    def resized(storage, size):  # FSDP and parking free memory so, and no operator tells of it
        resize(storage, size)
        allocations.measure(storage)

    def unmeasured(*arguments):
        with patch.object(allocations, "is_paused", True):
            return propagate(*arguments)

    def made_up_list(tensor):
        """The whole numbers that are read back are rows for each expert or rank: as many each."""
        if tensor.is_floating_point():
            return [1.0] * len(tensor)
        each, rest = divmod(allocations.routed_tokens, tensor.shape[-1])
        return np.broadcast_to(each + (np.arange(tensor.shape[-1]) < rest), tensor.shape).tolist()

    def parked(parking):
        if not parking._is_parked:
            with patch.object(allocations, "is_paused", True):
                parking._on_host = [
                    torch.empty(s.nbytes(), dtype=torch.uint8) for s in parking._storages
                ]
            for storage in parking._storages:
                storage.resize_(0)
            parking._is_parked = True

    return [
        (rank, "Mesh", lambda *_: mesh),
        (mesh, "from_data_ranks", lambda own: [own] * mesh.data_ranks),
        (rank, "open_weights", lambda _: ModelFiles(None, family, None, frozenset())),
        (rank, "kernels_for", lambda _, *choices: kernels_for(kind, *choices)),
        (rank.Parking, "park", parked),
        (torch.nn.Module, "to_empty", torch.nn.Module.to_empty if mesh.dims else _to_fake),
        (decoder, "initial_adapter", lambda name, shape, seed: torch.empty(shape)),
        (decoder, "local_region", lambda weight: tuple(map(slice, local(weight).shape))),
        (DeviceMesh, "__getitem__", _really(DeviceMesh.__getitem__)),
        (DeviceMesh, "_concatenate", _really(DeviceMesh._concatenate)),
        (decoder, "stored_shapes", lambda _: {}),
        (decoder, "load_weights", lambda *_, **__: None),
        (head, "_LOGITS_PER_CHUNK", chunk),
        (head, "_LOGITS_IN_CPU_CACHE", chunk),
        (torch.UntypedStorage, "resize_", resized),
        (propagator, "_propagate_tensor_meta_non_cached", unmeasured),
        (FakeTensor, "__bool__", lambda _: False),
        (FakeTensor, "item", lambda _: 1.0),
        (FakeTensor, "tolist", made_up_list),
        (FakeTensor, "numpy", lambda tensor: np.zeros(tensor.shape, np.float32)),
    ]


def _really(function):
    def outside_the_trace(*arguments):
        with _disable_current_modes():
            return function(*arguments)

    return outside_the_trace


def _to_fake(module, device):
    """`to_empty` swaps tensors, which a plain fake one refuses."""
    made = {id(w): torch.empty(w.shape) for w in module.parameters()}
    made = {id(w): torch.nn.Parameter(made[id(w)], w.requires_grad) for w in module.parameters()}
    for part in module.modules():
        part._parameters = {n: made.get(id(w)) for n, w in part._parameters.items()}
