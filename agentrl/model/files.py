"""Reading all of a Hugging Face model but its weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from agentrl.config.training import ModelConfig
from agentrl.errors import InputError, describe
from agentrl.model.hub import DESCRIPTION, locate, locate_model, refuse_adapters
from agentrl.textfiles import read_text

_PROBE = "What is 2 + 2?"
_MODEL_TYPES = ("qwen3", "qwen3_moe", "qwen2", "llama")
_STATIC_ROPE_TYPES = ("default", "linear", "yarn", "llama3")


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: Any
    """transformers' config, whose fields depend on the model type."""
    tokenizer: Any
    eos_ids: frozenset[int]


def open_model(model: ModelConfig) -> ModelFiles:
    folder = locate_model(model)
    config = _read_config(folder)
    return ModelFiles(folder, config, *open_tokenizer("model.path", folder, model, config))


def open_weights(model: ModelConfig) -> ModelFiles:
    """Of a model that is only ever given another's ids, and so needs no tokenizer."""
    return ModelFiles(folder := locate_model(model), _read_config(folder), None, frozenset())


def refuse_another_vocabulary(other: ModelFiles, policy: ModelFiles) -> None:
    """Each id that the policy can sample must mean the same to `other`."""
    try:
        theirs = _read_tokenizer(other.folder).get_vocab()
    except Exception as error:
        raise InputError(f"model.path: cannot read {other.folder}. {describe(error)}") from error
    ours, problem = policy.tokenizer.get_vocab(), None
    if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
        token = min(differing, key=ours.get)
        problem = f"id {ours[token]} is {token!r} to the policy, and not to it"
    elif (size := other.config.vocab_size) < policy.config.vocab_size:
        problem = f"it takes {size:,} ids, and the policy samples {policy.config.vocab_size:,}"
    if problem:
        raise InputError(f"model.path: {other.folder} has another vocabulary: {problem}.")


def open_tokenizer(
    key: str, folder: Path, model: ModelConfig, config: Any
) -> tuple[Any, frozenset[int]]:
    """With the recipe's chat template, and the ids that end a reply. `config` may be None."""
    try:
        tokenizer = _read_tokenizer(folder)
        generation = folder / "generation_config.json"
        declared = json.loads(read_text(generation)) if generation.is_file() else {}
    except Exception as error:
        raise InputError(f"{key}: cannot read {folder}. {describe(error)}") from error
    if not set(tokenizer.encode(_PROBE)).difference(tokenizer.all_special_ids):
        raise InputError(f"{key}: the tokenizer in {folder} has no vocabulary. Add tokenizer.json.")
    if model.chat_template is not None:
        tokenizer.chat_template = read_text(model.chat_template)
    if not tokenizer.chat_template:
        raise InputError(f"{model.path} has no chat template. Name one in model.chat_template.")
    eos_ids, in_config = set[int](), getattr(config, "eos_token_id", None)
    for eos in (tokenizer.eos_token_id, in_config, declared.get("eos_token_id")):
        eos_ids.update([eos] if isinstance(eos, int) else eos or ())
    return tokenizer, frozenset(eos_ids)


def _read_tokenizer(folder: Path) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not ((file := folder / "tokenizer.json").is_file() and tokenizer.is_fast):
        return tokenizer
    # A model's class builds these anew, and so garbles a file that only borrows its name.
    stored, built = Tokenizer.from_file(str(file)), tokenizer.backend_tokenizer
    for part in ("model", "normalizer", "pre_tokenizer", "decoder"):
        setattr(built, part, getattr(stored, part))
    return tokenizer


def tokenizer_folder(model: ModelConfig) -> Path:
    """No weights are downloaded."""
    return locate(model, DESCRIPTION)


def open_config(model: ModelConfig) -> Any:
    """transformers' config, with nothing else downloaded."""
    return _read_config(locate(model, ["config.json"]))


def window(config: Any) -> int:
    """The most tokens that the model can attend over."""
    rope, tokens = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] == "yarn":  # Qwen's instructions leave max_position_embeddings as is
        stretched = rope["original_max_position_embeddings"] * (rope.get("factor") or 1)
        return max(tokens, int(stretched))
    return tokens


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def expert_count(config: Any) -> int:
    return int(config.num_experts) if config.model_type == "qwen3_moe" else 0


def yarn_for_vllm(config: Any) -> dict[str, Any] | None:
    """RoPE's parameters, where vLLM might read another scale from the model's own file."""
    rope = config.rope_parameters
    return dict(rope) if rope["rope_type"] == "yarn" else None


def _spell_out_yarn_scale(config: Any) -> None:
    """transformers reads `attention_factor`, and vLLM `attn_factor`, a multiple of the usual."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    stretch = config.max_position_embeddings / rope["original_max_position_embeddings"]
    rope["factor"] = rope.get("factor") or stretch
    usual = 1 + 0.1 * math.log(max(rope["factor"], 1))
    vllms = rope.get("attn_factor", 1) * (usual if rope.pop("apply_yarn_scaling", True) else 1)
    if rope.get("attention_factor") is None and vllms != usual:
        rope["attention_factor"] = vllms
    scale = float(ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")[1])
    rope |= {"attention_factor": scale, "attn_factor": scale / usual}


def _read_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        refuse_adapters(folder)
        raise InputError(f"model.path: {folder} has no config.json, so it is not a model's folder.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"model.path: cannot read {folder}. {describe(error)}") from error
    _refuse_unsupported(config)
    if config.rope_parameters["rope_type"] == "yarn":
        _spell_out_yarn_scale(config)
    return config


def _refuse_unsupported(config: Any) -> None:
    if config.model_type not in _MODEL_TYPES:
        supported = ", ".join(_MODEL_TYPES)
        raise InputError(f"model.path: model_type {config.model_type} is not one of {supported}.")
    rope = config.rope_parameters
    fields = {
        "hidden_act": (config.hidden_act, ("silu", "swish")),
        "attention_dropout": (config.attention_dropout, (0, None)),
        "rope_type": (rope["rope_type"], _STATIC_ROPE_TYPES),
        "partial_rotary_factor": (rope.get("partial_rotary_factor"), (1, None)),
        "rope_interleaved": (getattr(config, "rope_interleaved", None), (False, None)),
        "sliding_window": (getattr(config, "sliding_window", None), (None,)),
        "quantization_config": (getattr(config, "quantization_config", None), (None,)),
        "is_causal": (getattr(config, "is_causal", None), (True, None)),
    }
    for name, (value, allowed) in fields.items():
        if value not in allowed:
            raise InputError(f"model.path: config.json sets {name} to {value!r}: not supported.")
