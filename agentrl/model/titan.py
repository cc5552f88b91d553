"""The one module that imports TorchTitan."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import fsdp
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding


class _AbsentKernels(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.endswith("_kernel"):
            return None
        raise AttributeError(name)


def _scatter_layouts(target: Any, dim: int, index: Any, value: object) -> list[Any]:
    free = [d for d in range(target.ndim) if d != dim % target.ndim]
    cuts = [Shard(d) for d in free if target.shape[d] == index.shape[d]]
    return [([each], [each, None, each, None]) for each in [Replicate(), *cuts]]


def _compile_at_first_call(
    function: Callable[..., Any], _compile: Any = torch.compile, **options: Any
) -> Callable[..., Any]:
    compiled = cache(partial(_compile, function, **options))
    return lambda *args, **kwargs: compiled()(*args, **kwargs)


# Each TorchTitan decoder imports triton, undeclared, for MoE kernels that dense models never call.
if importlib.util.find_spec("triton") is None:
    _kernels = "torchtitan.distributed.minimal_async_ep.kernels"
    sys.modules.setdefault(_kernels, _AbsentKernels(_kernels))

# torch 2.11 lacks these. TorchTitan names them for ways to shard and trace that are not used here.
vars(fsdp).setdefault("DataParallelMeshDims", type("DataParallelMeshDims", (), {}))
vars(torch.compiler).setdefault("_is_non_strict_tracing", lambda: False)
if torch.__version__ < "2.13":  # which cannot mark the experts of tokens that are split among ranks
    register_sharding(torch.ops.aten.scatter_.value)(_scatter_layouts)

# As it is imported, TorchTitan compiles flex attention, unused here, and so loads all of Inductor.
with patch.object(torch, "compile", _compile_at_first_call):
    from torchtitan.components.lora import LoRAConverter
    from torchtitan.distributed import parallel_dims
    from torchtitan.distributed.activation_checkpoint import FullAC
    from torchtitan.distributed.parallel_dims import ParallelDims
    from torchtitan.distributed.utils import set_spmd_backend
    from torchtitan.models.common import CosSinRoPE, Embedding, Linear
    from torchtitan.models.common.attention import GQAttention, QKVLinear
    from torchtitan.models.common.feed_forward import FeedForward
    from torchtitan.models.common.moe import (
        GroupedExperts,
        MoE,
        RoutedExperts,
        TokenChoiceTopKRouter,
    )
    from torchtitan.models.common.nn_modules import RMSNorm
    from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher
    from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
    from torchtitan.models.qwen3.sharding import set_qwen3_sharding_config
    from torchtitan.protocols.module import Module

set_spmd_backend("partial_dtensor")


def use_device(kind: str) -> None:
    """TorchTitan takes CUDA for granted where it finds no accelerator."""
    parallel_dims.device_type = kind


__all__ = [
    "AllToAllTokenDispatcher",
    "CosSinRoPE",
    "Embedding",
    "FeedForward",
    "FullAC",
    "GQAttention",
    "GroupedExperts",
    "Linear",
    "LoRAConverter",
    "MoE",
    "Module",
    "ParallelDims",
    "QKVLinear",
    "Qwen3Model",
    "Qwen3TransformerBlock",
    "RMSNorm",
    "RoutedExperts",
    "TokenChoiceTopKRouter",
    "set_qwen3_sharding_config",
    "use_device",
]
