"""From a model's config to an empty module on its device, cut up among the ranks."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from agentrl.config.training import LoraConfig, ParallelConfig
from agentrl.errors import InputError
from agentrl.model import titan
from agentrl.model.architecture import Architecture
from agentrl.model.devices import Kernels
from agentrl.model.files import expert_count
from agentrl.model.lora import with_adapters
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


def check_degrees(source: Any, degrees: ParallelConfig) -> None:
    heads, experts = source.num_key_value_heads, expert_count(source)
    if heads % degrees.tensor:
        raise InputError(
            f"trainer.parallel.tensor: {degrees.tensor} does not divide the model's {heads} "
            "key-value heads. trainer.parallel.context has no such limit."
        )
    if experts and degrees.tensor > 1 and degrees.expert == 1:
        # TorchTitan can split each expert instead, but its gradients then differ from one rank's.
        raise InputError("trainer.parallel.tensor needs trainer.parallel.expert for this model.")
    if degrees.expert > 1 and (not experts or experts % degrees.expert):
        raise InputError(
            f"trainer.parallel.expert: {degrees.expert} ranks cannot divide {experts} experts."
        )


def skeleton(source: Any, build: Build) -> Any:
    """The whole module, on the meta device."""
    degrees = build.mesh.degrees
    config = Architecture(source, build.max_context, build.kernels).model(build.value_head)
    if degrees.tensor > 1 or degrees.expert > 1:
        titan.set_qwen3_sharding_config(config, enable_sp=True, enable_ep=degrees.expert > 1)
        if build.value_head:  # one output cannot be split, so it is replicated as a norm is
            config.lm_head.sharding_config.state_shardings = (
                config.norm.sharding_config.state_shardings
            )
    if build.lora is not None:
        config = with_adapters(config, build.lora)
    with torch.device("meta"):
        module = config.build()
    if build.value_head:
        module.lm_head.requires_grad_(True)
    return module


def build_module(source: Any, build: Build) -> Any:
    module, dims = skeleton(source, build), build.mesh.dims
    if dims is not None and (dims.tp_enabled or dims.ep_enabled):
        module.parallelize(dims)
        if module.enable_weight_tying:
            module.tok_embeddings.weight = module.lm_head.weight
    if build.compile:
        for layer in module.layers.values():
            layer.compile(dynamic=True)
    if build.checkpointing:
        titan.FullAC.Config(preserve_rng_state=False).build().apply(module)
    if dims is not None:
        shard(module, dims, build.compute_dtype, build.offload)
    module.to_empty(device="cpu" if build.offload else build.device)
    with torch.no_grad():
        module.init_states(buffer_device=build.device)
    first, *others = (layer.attention.rope for layer in module.layers.values())
    for rope in others:  # a long context's table would take gigabytes, were it kept for each layer
        rope.cache = first.cache
    _freeze_padding(module.tok_embeddings, source.pad_token_id)
    if module.enable_weight_tying and dims is None and build.device.type == "cpu":
        module.tok_embeddings.sparse = True  # its few rows are added to the head's dense gradient
    return module


def _freeze_padding(embedding: Any, pad_id: int | None) -> None:
    """As in transformers, looking up the padding token gives its embedding no gradient."""
    rows, start = embedding.num_embeddings, 0
    if (group := embedding.tp_group) is not None:  # it looks up in its own rows
        share = -(-rows // group.size())
        start = share * group.rank()
        rows = min(share, rows - start)
    if pad_id is not None and start <= pad_id < start + rows:
        embedding.padding_idx = pad_id - start
