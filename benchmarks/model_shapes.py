"""The shapes of the models that the large recipes name, and the work that a model does."""

from typing import Any

from transformers import AutoConfig

from agentrl.model.building import Build, skeleton
from agentrl.model.families import family_of
from agentrl.trainer.operations import Operations

_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_SHAPES = {
    "Qwen3.5-0.8B": ("qwen3_5_text", (24, 1024, 3584, 8, 2, True)),
    "Qwen3.5-2B": ("qwen3_5_text", (24, 2048, 6144, 8, 2, True)),
    "Qwen3.5-9B": ("qwen3_5_text", (32, 4096, 12288, 16, 4, False)),
    "Qwen3-1.7B": ("qwen3", (28, 2048, 6144, 16, 8, True)),
    "Qwen3-4B": ("qwen3", (36, 2560, 9728, 32, 8, True)),
    "Qwen3-8B": ("qwen3", (36, 4096, 12288, 32, 8, False)),
    "Qwen3-32B": ("qwen3", (64, 5120, 25600, 64, 8, False)),
    "Qwen3-30B-A3B": ("qwen3_moe", (48, 2048, 6144, 32, 4, False)),
    "Qwen3-235B-A22B": ("qwen3_moe", (94, 4096, 12288, 64, 4, False)),
    "DeepSeek-R1-0528-Qwen3-8B": ("qwen3", (36, 4096, 12288, 32, 8, False)),
    "DeepSeek-R1-Distill-Qwen-1.5B": ("qwen2", (28, 1536, 8960, 12, 2, False)),
}


def config_of(name: str, **changes: object) -> Any:
    """transformers' config, for a name with or without its owner."""
    kind, sizes = _SHAPES[name.rpartition("/")[2]]
    fields = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
    fields |= dict(zip(_FIELDS, sizes, strict=True))
    if kind == "qwen3_moe":
        fields |= _EXPERTS | {"norm_topk_prob": True}
        fields |= {"moe_intermediate_size": 1536} if name.endswith("A22B") else {}
    elif kind == "qwen3_5_text":
        fields |= {"vocab_size": 248320, "head_dim": 256, "max_position_embeddings": 262144}
        fields["linear_num_value_heads"] = 32 if name.endswith("9B") else 16
    return AutoConfig.for_model(kind, **fields | changes)


def operations_of(config: Any) -> Operations:
    family = family_of(config)
    return Operations.of(family, skeleton(family, Build(2)))
