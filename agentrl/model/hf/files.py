"""Reading all of a Hugging Face model but its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer

from agentrl.config.training import ModelConfig
from agentrl.errors import InputError, describe
from agentrl.model.families import Family, family_class
from agentrl.model.hf.hub import (
    DESCRIPTION,
    PROCESSORS_TEMPLATE,
    locate,
    locate_model,
    refuse_adapters,
    weight_files,
)
from agentrl.model.hf.json_files import read_fields
from agentrl.textfiles import read_text

_PROBE = "What is 2 + 2?"


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    family: Family
    tokenizer: Any
    eos_ids: frozenset[int]

    @property
    def config(self) -> Any:
        """transformers' config of the decoder, whose fields depend on the model type."""
        return self.family.config


def open_model(model: ModelConfig) -> ModelFiles:
    family = _read_family(folder := locate_model(model))
    return ModelFiles(folder, family, *open_tokenizer("model.path", folder, model, family.source))


def open_weights(model: ModelConfig) -> ModelFiles:
    """Without the tokenizer, for those who are only ever given ids."""
    return ModelFiles(folder := locate_model(model), _read_family(folder), None, frozenset())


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
        declared = read_fields(generation) if generation.is_file() else {}
    except Exception as error:
        raise InputError(f"{key}: cannot read {folder}. {describe(error)}") from error
    if not set(tokenizer.encode(_PROBE)).difference(tokenizer.all_special_ids):
        raise InputError(f"{key}: the tokenizer in {folder} has no vocabulary. Add tokenizer.json.")
    if model.chat_template is not None:
        tokenizer.chat_template = read_text(model.chat_template)
    if not tokenizer.chat_template:
        raise InputError(f"{model.path} has no chat template. Name one in model.chat_template.")
    configs = [] if config is None else [config, config.get_text_config()]
    eos_ids, in_configs = set[int](), [getattr(each, "eos_token_id", None) for each in configs]
    for eos in (tokenizer.eos_token_id, *in_configs, declared.get("eos_token_id")):
        eos_ids.update([eos] if isinstance(eos, int) else eos or ())
    return tokenizer, frozenset(eos_ids)


def _read_tokenizer(folder: Path) -> Any:
    # mistral-common's tokenizer, which that file would pick, runs no chat template.
    options = {"mistral_format": False} if (folder / "tekken.json").exists() else {}
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    if not tokenizer.chat_template and (folder / PROCESSORS_TEMPLATE).is_file():
        tokenizer.chat_template = read_fields(folder / PROCESSORS_TEMPLATE)["chat_template"]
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


def open_family(model: ModelConfig) -> Family:
    """Only its config is downloaded."""
    return _read_family(locate(model, ["config.json", "adapter_config.json"]))


def window(config: Any) -> int:
    """The most tokens that the model can attend over."""
    config = config.get_text_config()
    rope, tokens = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if rope.get("rope_type") == "yarn":  # Qwen's instructions leave max_position_embeddings as is
        stretched = rope["original_max_position_embeddings"] * (rope.get("factor") or 1)
        return int(max(tokens, stretched))
    if rope.get("rope_type") == "longrope":  # past this, all earlier tokens' keys would change
        return int(rope["original_max_position_embeddings"])
    return int(tokens)


def _read_family(folder: Path) -> Family:
    if not (folder / "config.json").is_file():
        refuse_adapters(folder)
        if (folder / "checkpoint.json").is_file():
            raise InputError(
                f"model.path: {folder} is a checkpoint, which only a run's own model.path can "
                "name, and only inside its run folder. `agentrl export` makes a model of it."
            )
        inner = folder / "model"
        hint = f" Did you mean {inner}?" if (inner / "config.json").is_file() else ""
        raise InputError(
            f"model.path: {folder} has no config.json, so it is not a model's folder.{hint}"
        )
    try:
        fields = read_fields(folder / "config.json")
        if "model_type" not in fields:
            raise InputError(f"model.path: {folder / 'config.json'} names no model_type.")
        # A plugin is imported first, since it may register its config with transformers.
        make = family_class(kind := str(fields["model_type"]))
        if kind not in CONFIG_MAPPING:
            raise InputError(
                f"model.path: transformers {transformers.__version__} does not know the model_type "
                f"{kind}, and code in a model's folder is never run."
            )
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.path: cannot read {folder}. {describe(error)}") from error
    if (text := config.get_text_config()) is not config:
        text.tie_word_embeddings = _is_tied(config, text, folder)
    return make(config)


def _is_tied(whole: Any, text: Any, folder: Path) -> bool:
    """Beside a vision tower, two configs say it. Where they disagree, the weights decide."""
    from agentrl.model.hf.weights import HEAD, stored_shapes  # it imports TorchTitan

    outer, inner = (getattr(each, "tie_word_embeddings", False) for each in (whole, text))
    if outer == inner or not all((folder / name).is_file() for name in weight_files(folder)):
        return bool(inner)
    return not any(name.endswith(HEAD) for name in stored_shapes(folder))
