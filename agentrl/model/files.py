"""Finding a Hugging Face model's folder, and reading all of it but the weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer

from agentrl.config.training import ModelConfig
from agentrl.errors import InputError, describe
from agentrl.textfiles import read_text

_HUB_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
_MODEL_TYPES = ("qwen3", "qwen2", "llama")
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

    @property
    def window(self) -> int:
        """The most tokens that the model can attend over."""
        rope, window = self.config.rope_parameters, int(self.config.max_position_embeddings)
        if rope["rope_type"] == "yarn":  # Qwen's instructions leave max_position_embeddings as is
            stretched = rope["original_max_position_embeddings"] * (rope.get("factor") or 1)
            return max(window, int(stretched))
        return window


def open_model(model: ModelConfig) -> ModelFiles:
    folder = _locate(model.path)
    if not (folder / "config.json").is_file():
        raise InputError(f"model.path: {folder} has no config.json, so it is not a model's folder.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _refuse_unsupported(config)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        generation = folder / "generation_config.json"
        declared = json.loads(read_text(generation)) if generation.is_file() else {}
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.path: cannot read {folder}. {describe(error)}") from error
    if model.chat_template is not None:
        tokenizer.chat_template = read_text(model.chat_template)
    if not tokenizer.chat_template:
        raise InputError(f"{model.path} has no chat template. Name one in model.chat_template.")
    eos_ids: set[int] = set()
    for eos in (tokenizer.eos_token_id, config.eos_token_id, declared.get("eos_token_id")):
        eos_ids.update([eos] if isinstance(eos, int) else eos or ())
    return ModelFiles(folder, config, tokenizer, frozenset(eos_ids))


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _locate(path: str) -> Path:
    local = Path(path).expanduser()
    if local.is_dir():
        return local
    # What looks like a path is not sent to the hub.
    if local.is_absolute() or path.startswith(".") or Path(local.parts[0]).is_file():
        raise InputError(f"model.path: there is no folder {path}.")
    try:
        # The hub's own bars would garble the progress display, and fill logs.
        return Path(snapshot_download(path, allow_patterns=_HUB_FILES, tqdm_class=_NoBar))
    except Exception as error:
        raise InputError(
            f"model.path: '{path}' is not a folder, and Hugging Face did not provide it "
            f"({type(error).__name__}). Check the name, the network and your access to the model."
        ) from error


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
