"""The operators and the waits for the device in one rank's pass through a mixture of experts.

The real layers run forward and backward on the meta device, with routing replay and the recipe's
expert parallelism and activation checkpointing. The paths differ only in their experts: each has
CUDA's attention, and norms that are not fused. FSDP and the head are left out.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from agentrl.config.schema import Recipe
from agentrl.config.training import KernelsConfig, ParallelConfig
from agentrl.model import titan
from agentrl.model.attention import Layout, Segment
from agentrl.model.building import Build, skeleton
from agentrl.model.families import family_of
from agentrl.model.kernels.cuda import CudaAttention
from agentrl.model.kernels.selection import Kernels, kernels_for
from agentrl.model.mixing import Mixing
from agentrl.model.parallel import Mesh
from agentrl.model.routing import Routers
from benchmarks.model_shapes import config_of

Path = Literal["loop", "cuda", "npu"]
_TOKENS = 1024  # the counts are the same for any number that gives each expert a token


class PassCounts(NamedTuple):
    operators: int
    """All that the host dispatches."""
    waits: int
    """Reads from the device, each of which stops the host until the device has caught up."""


def count_pass(recipe: Recipe, path: Path) -> PassCounts:
    """The `npu` path needs torch_npu, but no NPU."""
    family, ranks = family_of(config_of(recipe.model.path)), recipe.trainer.parallel.expert
    wanted = KernelsConfig(experts=path != "loop")
    own = kernels_for("npu" if path == "npu" else "cuda", True, wanted)
    swiglu = own.swiglu if path == "npu" else _FusedSwiglu.apply
    kernels = Kernels(CudaAttention, swiglu=swiglu, experts=own.experts)
    with _mesh(ranks) as mesh, _ascends_derivatives() if path == "npu" else nullcontext():
        build = Build(_TOKENS, bf16=True, device=torch.device("meta"), kernels=kernels, mesh=mesh)
        module = skeleton(family, build).bfloat16()
        if ranks > 1:
            family.parallelize(module, build)
        if recipe.trainer.activation_checkpointing:
            titan.FullAC.Config(preserve_rng_state=False).build().apply(module)
        routers = Routers(family, family.parts(module))
        layout = Layout.of([Segment(_TOKENS, np.arange(_TOKENS))])
        ids = torch.zeros(1, _TOKENS, dtype=torch.int64, device="meta")
        given = ids.new_zeros(_TOKENS, *routers.shape, dtype=torch.int16)
        replay = routers.watched(given) if recipe.trainer.replay_routing else nullcontext()
        counter = _Counter(_TOKENS * routers.shape[1])
        reading = patch.object(Tensor, "tolist", lambda counts: counter.read(counts))
        no_autocast = patch.multiple(  # which refuses the meta device
            torch, autocast=lambda **_: nullcontext(), is_autocast_enabled=lambda _=None: False
        )
        with reading, no_autocast, counter, replay:
            mixing = Mixing(layout, kernels, mesh, build.device, None)
            module(ids, ids, mixing, lambda hidden, project: hidden).sum().backward()
    return counter.counts


class _FusedSwiglu(torch.autograd.Function):
    """For Triton's, which cannot run on the meta device: one operator each way."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return torch.empty_like(gate)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor]:
        gradient = torch.empty_like(ctx.saved_tensors[0])
        return gradient, gradient


class _Counter(TorchDispatchMode):
    """Any other read than `tolist` raises, since a meta tensor holds nothing."""

    def __init__(self, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts, self._rows = PassCounts(0, 0), rows

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts = PassCounts(self.counts.operators + 1, self.counts.waits)
        return func(*args, **kwargs or {})

    def read(self, counts: Tensor) -> Any:
        """Of rows, for each expert or rank. They are made up to be even."""
        self.counts = self.counts._replace(waits=self.counts.waits + 1)
        return np.full(counts.shape, self._rows // counts.shape[-1]).tolist()


@contextmanager
def _mesh(ranks: int) -> Iterator[Mesh]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield Mesh(ParallelConfig(fsdp=ranks, expert=ranks))
    finally:
        dist.destroy_process_group()


@contextmanager
def _ascends_derivatives() -> Iterator[None]:
    """torch_npu registers them for the NPU alone."""
    importlib.import_module("torch_npu")
    names = "npu_swiglu npu_moe_token_permute npu_moe_token_unpermute _npu_moe_token_unpermute"
    with torch.library._scoped_library("npu", "IMPL") as library:
        for name in names.split():
            derivative = torch.library.get_kernel(f"npu::{name}", "AutogradPrivateUse1")
            library.impl(name, derivative.call_boxed, "AutogradMeta", with_keyset=True)
        yield
