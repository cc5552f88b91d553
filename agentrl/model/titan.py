"""The one module that imports TorchTitan."""

import importlib.util
import sys
from types import ModuleType
from typing import Any


class _AbsentKernels(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.endswith("_kernel"):
            return None
        raise AttributeError(name)


# Each TorchTitan decoder imports triton, undeclared, for MoE kernels that dense models never call.
if importlib.util.find_spec("triton") is None:
    _kernels = "torchtitan.distributed.minimal_async_ep.kernels"
    sys.modules.setdefault(_kernels, _AbsentKernels(_kernels))

from torchtitan.distributed.activation_checkpoint import FullAC
from torchtitan.distributed.utils import set_spmd_backend
from torchtitan.models.common import CosSinRoPE, Embedding, Linear
from torchtitan.models.common.attention import GQAttention, QKVLinear
from torchtitan.models.common.feed_forward import FeedForward
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.protocols.module import Module

set_spmd_backend("partial_dtensor")

__all__ = [
    "CosSinRoPE",
    "Embedding",
    "FeedForward",
    "FullAC",
    "GQAttention",
    "Linear",
    "Module",
    "QKVLinear",
    "Qwen3Model",
    "Qwen3TransformerBlock",
    "RMSNorm",
]
