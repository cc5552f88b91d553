"""LoRA's first adapters, and trained ones in PEFT's format."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from agentrl.config.training import LoraConfig
from agentrl.model.hf.weights import save_tensors
from agentrl.seeds import derive_seed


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
    # In full, so that PEFT adapts no expert or vision tower, and refuses a class that lacks them.
    modules = {name.removeprefix("base_model.model.").rpartition(".lora_")[0] for name in named}
    save_tensors(named, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": sorted(modules),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
