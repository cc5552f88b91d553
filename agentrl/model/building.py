"""From a model's config to an empty module on its device, cut up among the ranks."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from agentrl.config.training import LoraConfig
from agentrl.model import titan
from agentrl.model.families import Family
from agentrl.model.kernels.selection import Kernels
from agentrl.model.parallel import Mesh
from agentrl.model.sharding import shard

# Under bf16, Qwen3's query and key norms get bf16 inputs and keep fp32 weights, as intended.
warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")
# TorchTitan's router asks autocast for fp32, and off CUDA gets autocast turned off instead.
warnings.filterwarnings("ignore", "In .* autocast, but the target dtype is not supported")


@dataclass(frozen=True)
class Build:
    max_context: int
    bf16: bool = False
    checkpointing: bool = False
    compile: bool = False
    offload: bool = False
    value_head: bool = False
    """One number for each token in place of logits, for a critic."""
    lora: LoraConfig | None = None
    seed: int = 0
    """Of the adapters."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    kernels: Kernels = field(default_factory=Kernels)
    mesh: Mesh = field(default_factory=Mesh)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float32

    @property
    def pins_memory(self) -> bool:
        return self.kernels.pinned_memory and self.device.type != "cpu"


def skeleton(family: Family, build: Build) -> Any:
    """The whole module, on the meta device."""
    with torch.device("meta"):
        module = family.skeleton(build)
    if build.value_head:
        module.lm_head.requires_grad_(True)
    return module


def build_module(family: Family, build: Build) -> Any:
    module, dims = skeleton(family, build), build.mesh.dims
    is_tied = family.is_tied and not build.value_head
    if dims is not None and (dims.tp_enabled or dims.ep_enabled):
        family.parallelize(module, build)
    parts = family.parts(module)
    if build.compile:
        for layer in parts.layers:
            layer.compile(dynamic=True)
    if build.checkpointing:
        titan.FullAC.Config(preserve_rng_state=False).build().apply(parts.body)
    if dims is not None:
        shard(module, parts, is_tied, dims, build.compute_dtype, build.offload, build.pins_memory)
    module.to_empty(device="cpu" if build.offload else build.device)
    with torch.no_grad():
        family.initialize(module, build)
    if is_tied and dims is None and build.device.type == "cpu":
        parts.embedding.sparse = True  # its few rows are added to the head's dense gradient
    return module
