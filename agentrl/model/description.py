"""All of an exported model but its weights, written so that transformers 4 and 5 and vLLM agree."""

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from agentrl.model.files import ModelFiles, expert_count
from agentrl.textfiles import read_text


def write_description(
    source: ModelFiles, stop_ids: Collection[int], folder: Path, dtype: torch.dtype
) -> None:
    config = copy.deepcopy(source.config)
    config.dtype = dtype
    config.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)

    fields, rope = _read(folder / "config.json"), dict(config.rope_parameters)
    fields |= {"torch_dtype": fields["dtype"], "rope_theta": rope.pop("rope_theta")}
    if rope["rope_type"] != "default":
        fields["rope_scaling"] = rope
    if experts := expert_count(config):
        fields["num_experts"] = experts
    _write(folder / "config.json", fields)

    # This class takes tokenizer.json as it is. Others rebuild parts of it.
    fields = _read(folder / "tokenizer_config.json")
    fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    fields["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(fields.get("extra_special_tokens"), list):  # a dict, to transformers 4
        fields["additional_special_tokens"] = fields.pop("extra_special_tokens")
    _write(folder / "tokenizer_config.json", fields)

    own = source.folder / "generation_config.json"
    usual = {name: getattr(config, name, None) for name in ("bos_token_id", "pad_token_id")}
    fields = _read(own) if own.is_file() else usual
    fields.pop("_from_model_config", None)  # with it, config.json's ids could take over
    _write(folder / own.name, fields | {"eos_token_id": sorted(stop_ids)})


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(read_text(path)))


def _write(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")
