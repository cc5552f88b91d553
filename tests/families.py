"""A small random model of each family, with its real config's oddities and its released layout."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SMALL = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "eos_token_id": 0,
}
_QWEN3_5 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_GEMMA3 = {
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    },
    "pad_token_id": 2,
}
FAMILIES = {
    "qwen3_5": _QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5
    | {"num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    "mistral": {"sliding_window": 9, "head_dim": 12},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    "glm4": {"head_dim": 16, "attention_bias": True, "partial_rotary_factor": 0.5},
    "glm4_moe": _ROUTED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "phi3": {
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": 256,
        "sliding_window": 40,
        "resid_pdrop": 0.1,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0, 1.2, 1.5, 2.0],
            "long_factor": [1.0, 4.0, 9.0, 30.0],
        },
    },
    "smollm3": {"no_rope_layers": [1, 0], "tie_word_embeddings": True},
    "granite": {
        "attention_multiplier": 0.2,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
        "attention_dropout": 0.1,
        "tie_word_embeddings": True,
    },
    "deepseek_v3": _ROUTED
    | {"n_group": 2, "topk_group": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 24, "kv_lora_rank": 16}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    | {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 64,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        }
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_QWENS_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "num_position_embeddings": 4}
_TOWERS = {
    "qwen3_5": _QWENS_TOWER,
    "qwen3_5_moe": _QWENS_TOWER,
    "gemma3": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
}


def write_family(folder, kind, tokenizer_from, **changes):
    fields = SMALL | {"bos_token_id": None, "pad_token_id": None} | FAMILIES.get(kind, {}) | changes
    make = AutoModelForCausalLM
    if kind in _TOWERS:
        tower = _TOWERS[kind] | {"out_hidden_size": fields["hidden_size"]}
        tied = fields.get("tie_word_embeddings", kind == "gemma3")
        fields = {"text_config": fields, "vision_config": tower, "tie_word_embeddings": tied}
        fields |= {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
        make = AutoModelForImageTextToText
    torch.manual_seed(0)
    model = make.from_config(AutoConfig.for_model(kind, **json.loads(json.dumps(fields))))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # slow to forget, so that a lost state shows
                tensor.uniform_(-5, 0)
            elif tensor.ndim == 1:
                tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)

    is_qwen = kind.startswith("qwen3_5")
    tensors = model.state_dict() if is_qwen else load_file(folder / "model.safetensors")
    if model.config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    # What predicts further tokens, which transformers has no module for.
    if is_qwen:
        tensors["mtp.norm.weight"] = torch.randn(model.config.text_config.hidden_size)
    elif "num_nextn_predict_layers" in fields:
        name = f"model.layers.{fields['num_hidden_layers']}.enorm.weight"
        tensors[name] = torch.randn(fields["hidden_size"])
    save_file(
        {n: t.clone() for n, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tokenizer_from / name, folder)
    return folder
