"""Reading and writing Hugging Face weight files. Tensors are renamed, never rearranged."""

import copy
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError, safe_open
from torch import Tensor

from agentrl.errors import InputError
from agentrl.model.files import ModelFiles

_MODULE_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def hugging_face_name(name: str) -> str:
    parts = [_MODULE_NAMES.get(part, part) for part in name.split(".") if part != "qkv_linear"]
    return name if name == _HEAD else ".".join(["model", *parts])


@torch.no_grad()
def load_weights(weights: Mapping[str, Tensor], folder: Path) -> None:
    """Fill `weights`, one tensor at a time. Every tensor on either side must find its match."""
    wanted = {hugging_face_name(name): weight for name, weight in weights.items()}
    loaded: set[str] = set()
    for stored_name, tensor in _stored_tensors(folder):
        name = _EMBEDDING if stored_name == _HEAD and _HEAD not in wanted else stored_name
        if name not in wanted:
            raise InputError(f"{folder} holds {name}, for which its config.json has no place.")
        if tensor.shape != wanted[name].shape:
            raise InputError(
                f"{folder}: {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(wanted[name].shape)}."
            )
        if name in loaded and not torch.equal(wanted[name], tensor.float()):
            raise InputError(f"{folder}: tie_word_embeddings is set, but {_HEAD} is different.")
        wanted[name].copy_(tensor)
        loaded.add(name)
    if missing := sorted(wanted.keys() - loaded):
        raise InputError(f"{folder} lacks {len(missing)} tensors, among them {missing[0]}.")


def export_model(weights: Mapping[str, Tensor], source: ModelFiles, folder: Path) -> None:
    """A folder that transformers loads. It is fp32, since bf16 would round small updates away."""
    tensors = {hugging_face_name(name): weight.detach() for name, weight in weights.items()}
    save_torch_state_dict(tensors, folder)
    config = copy.deepcopy(source.config)
    config.dtype = torch.float32
    config.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    if (generation := source.folder / "generation_config.json").is_file():
        shutil.copyfile(generation, folder / generation.name)


def _stored_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    index, names = folder / "model.safetensors.index.json", ["model.safetensors"]
    if index.is_file() and not (folder / names[0]).is_file():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for path in (folder / name for name in names):
        try:
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if not name.endswith("rotary_emb.inv_freq"):  # old files store this buffer
                        yield name, file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read the weights in {path}: {error}") from error
