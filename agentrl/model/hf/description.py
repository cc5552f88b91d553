"""All of an exported model but its weights, written so that transformers 4 and 5 and vLLM agree."""

import shutil
from collections.abc import Collection
from pathlib import Path

import torch

from agentrl.model.hf.files import ModelFiles
from agentrl.model.hf.hub import PROCESSORS
from agentrl.model.hf.json_files import read_fields, write_fields


def write_description(
    source: ModelFiles, stop_ids: Collection[int], folder: Path, dtype: torch.dtype
) -> None:
    source.family.write_config(source.folder, folder, str(dtype).removeprefix("torch."))
    source.tokenizer.save_pretrained(folder)
    for name in PROCESSORS:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)

    # This class takes tokenizer.json as it is. Others rebuild parts of it.
    fields = read_fields(folder / "tokenizer_config.json")
    fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    fields["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(fields.get("extra_special_tokens"), list):  # a dict, to transformers 4
        fields["additional_special_tokens"] = fields.pop("extra_special_tokens")
    write_fields(folder / "tokenizer_config.json", fields)

    own = source.folder / "generation_config.json"
    usual = {name: getattr(source.config, name, None) for name in ("bos_token_id", "pad_token_id")}
    fields = read_fields(own) if own.is_file() else usual
    fields.pop("_from_model_config", None)  # with it, config.json's ids could take over
    write_fields(folder / own.name, fields | {"eos_token_id": sorted(stop_ids)})
