"""Finding a Hugging Face model's folder, and reading all of it but the weights."""

import json
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer

from agentrl.config.training import ModelConfig
from agentrl.errors import AbsentError, InputError, describe
from agentrl.textfiles import read_text

_HUB_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
_MODEL_TYPES = ("qwen3", "qwen3_moe", "qwen2", "llama")
_STATIC_ROPE_TYPES = ("default", "linear", "yarn", "llama3")


class _NoBar(tqdm):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    config: Any
    """transformers' config, whose fields depend on the model type."""
    tokenizer: Any
    eos_ids: frozenset[int]


def open_model(model: ModelConfig) -> ModelFiles:
    folder = _locate(model, _HUB_FILES)
    config = _read_config(folder)
    return ModelFiles(folder, config, *open_tokenizer("model.path", folder, model, config))


def open_tokenizer(
    key: str, folder: Path, model: ModelConfig, config: Any
) -> tuple[Any, frozenset[int]]:
    """With the recipe's chat template, and the ids that end a reply. `config` may be None."""
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = folder / "generation_config.json"
        declared = json.loads(read_text(generation)) if generation.is_file() else {}
    except Exception as error:
        raise InputError(f"{key}: cannot read {folder}. {describe(error)}") from error
    if model.chat_template is not None:
        tokenizer.chat_template = read_text(model.chat_template)
    if not tokenizer.chat_template:
        raise InputError(f"{model.path} has no chat template. Name one in model.chat_template.")
    eos_ids, in_config = set[int](), getattr(config, "eos_token_id", None)
    for eos in (tokenizer.eos_token_id, in_config, declared.get("eos_token_id")):
        eos_ids.update([eos] if isinstance(eos, int) else eos or ())
    return tokenizer, frozenset(eos_ids)


def tokenizer_folder(model: ModelConfig) -> Path:
    """No weights are downloaded."""
    return _locate(model, [pattern for pattern in _HUB_FILES if "safetensors" not in pattern])


def open_config(model: ModelConfig) -> Any:
    """transformers' config, with nothing else downloaded."""
    return _read_config(_locate(model, ["config.json"]))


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


def local_folder(path: str) -> Path | None:
    """None for a name on a hub. What looks like a path is not sent there."""
    if (local := Path(path).expanduser()).is_dir():
        return local
    if local.is_absolute() or path.startswith(".") or Path(local.parts[0]).is_file():
        raise AbsentError(f"model.path: there is no folder {path}.")
    return None


def _locate(model: ModelConfig, patterns: list[str]) -> Path:
    if local := local_folder(path := model.path):
        return local
    # The hub's own bars would garble the progress display, and fill logs.
    hub, download = "Hugging Face", partial(snapshot_download, tqdm_class=_NoBar)
    if model.hub == "modelscope":
        try:
            hub, download = "ModelScope", import_module("modelscope").snapshot_download
        except ImportError as error:
            raise InputError("model.hub: ModelScope needs `pip install modelscope`.") from error
    try:
        return Path(str(download(path, allow_patterns=patterns)))
    except Exception as error:
        raise AbsentError(
            f"model.path: '{path}' is not a folder, and {hub} did not provide it "
            f"({type(error).__name__}). Check the name, the network and your access to the model."
        ) from error


def _read_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise InputError(f"model.path: {folder} has no config.json, so it is not a model's folder.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"model.path: cannot read {folder}. {describe(error)}") from error
    _refuse_unsupported(config)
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
