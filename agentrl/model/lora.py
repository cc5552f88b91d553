"""LoRA through TorchTitan's converter, and its adapters in PEFT's format."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agentrl.config.training import LoraConfig
from agentrl.errors import InputError
from agentrl.model import titan
from agentrl.model.weights import save_tensors
from agentrl.seeds import derive_seed

_CONFIG_NAMES = {
    "q_proj": "wq",
    "k_proj": "wkv",
    "v_proj": "wkv",
    "o_proj": "wo",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def with_adapters(config: Any, lora: LoraConfig) -> Any:
    present = {name.rpartition(".")[2] for name, *_ in config.traverse(titan.Linear.Config)}
    if not (targets := present.intersection(_CONFIG_NAMES[name] for name in lora.targets)):
        raise InputError("trainer.lora.targets: this model has those only in its experts.")
    converter = titan.LoRAConverter.Config(
        rank=lora.rank, alpha=lora.scale * lora.rank, target_modules=sorted(targets)
    )
    return converter.build().convert(config)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def initial_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """PEFT's distribution. It is drawn whole, so that no layout of ranks changes it."""
    if ".lora_b." in name:
        return torch.zeros(shape)
    generator, bound = torch.Generator().manual_seed(derive_seed(seed, name)), shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def write_adapter(
    tensors: Iterable[tuple[str, Tensor]], lora: LoraConfig, base_model: str, folder: Path
) -> None:
    """`tensors` are named as Hugging Face names their projections."""
    named = {
        "base_model.model." + name.replace("lora_a", "lora_A").replace("lora_b", "lora_B"): tensor
        for name, tensor in tensors
    }
    save_tensors(named, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": sorted({name.split(".")[-3] for name in named}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
