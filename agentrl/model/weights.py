"""Reading and writing Hugging Face weight files. Tensors are renamed, never rearranged."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from agentrl.errors import InputError
from agentrl.model.hub import INDEX, ONE_FILE, weight_files
from agentrl.model.parallel import local, local_region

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
    "moe": "mlp",
    "inner_experts": "experts",
    "w1_EFD": "gate_proj",
    "w2_EDF": "down_proj",
    "w3_EFD": "up_proj",
}
_ONLY_IN_TITAN = ("qkv_linear", "router", "routed_experts")
HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

Region = tuple[slice, ...]


def hugging_face_name(name: str) -> str:
    parts = [
        _MODULE_NAMES.get(part, part) for part in name.split(".") if part not in _ONLY_IN_TITAN
    ]
    return name if name == HEAD else ".".join(["model", *parts])


def stored_as(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A stack of experts is stored as a tensor for each."""
    if tensor.ndim < 3:
        yield hugging_face_name(name), tensor
    else:
        yield from ((_expert_name(name, number), part) for number, part in enumerate(tensor))


def _expert_name(name: str, number: int) -> str:
    experts, _, projection = hugging_face_name(name).rpartition(".")
    return f"{experts}.{number}.{projection}.weight"


class _Piece(NamedTuple):
    """A stored tensor, and what this rank takes from it."""

    name: str
    shape: list[int]
    region: Region
    target: Tensor | None


def load_weights(weights: Mapping[str, Tensor], folder: Path, skip_head: bool = False) -> None:
    """Read this rank's shard of each. Every tensor on either side must find its match."""
    with _opened(folder) as stored:
        if skip_head and _EMBEDDING in stored:
            stored.pop(HEAD, None)
        tied_copy = None if HEAD in weights else stored.pop(HEAD, None)
        if tied_copy is not None and _EMBEDDING not in stored:
            stored[_EMBEDDING], tied_copy = tied_copy, None
        pieces = [piece for item in weights.items() for piece in _pieces(*item, stored)]
        wanted = {piece.name for piece in pieces}
        if surplus := sorted(stored.keys() - wanted):
            raise InputError(
                f"{folder} holds {surplus[0]}, for which its config.json has no place."
            )
        if missing := sorted(wanted - stored.keys()):
            raise InputError(f"{folder} lacks {len(missing)} tensors, among them {missing[0]}.")
        for name, shape, region, target in pieces:
            if (found := stored[name].get_shape()) != shape:
                raise InputError(
                    f"{folder}: {name} has shape {found}, but config.json implies {shape}."
                )
            if target is None or not target.numel():
                continue
            target.copy_(part := stored[name][region])
            if name == _EMBEDDING and tied_copy and not torch.equal(part, tied_copy[region]):
                raise InputError(f"{folder}: tie_word_embeddings is set, but {HEAD} is different.")


def _pieces(name: str, weight: Tensor, stored: Mapping[str, Any]) -> Iterator[_Piece]:
    shape, region, shard = list(weight.shape), local_region(weight), local(weight)
    own_name = hugging_face_name(name)
    experts, _, projection = own_name.rpartition(".")
    if weight.ndim < 3 or own_name in stored:
        yield _Piece(own_name, shape, region, shard)
    elif (fused := f"{experts}.gate_up_proj") in stored:  # as transformers 5 holds them in memory
        shift = shape[1] if projection == "up_proj" else 0
        rows = slice(region[1].start + shift, region[1].stop + shift)
        yield _Piece(fused, [shape[0], 2 * shape[1], shape[2]], (region[0], rows, region[2]), shard)
    else:
        held = range(region[0].start, region[0].stop)
        for number in range(shape[0]):
            target = shard[number - held.start] if number in held else None
            yield _Piece(_expert_name(name, number), shape[1:], region[1:], target)


def weights_checksum(folder: Path) -> int:
    """Of each tensor's first row, as checkpoints of format 1 have it."""
    total = 0
    with _opened(folder) as stored:
        for name, tensor in sorted(stored.items()):
            row = tensor[:1] if len(tensor.get_shape()) > 1 else tensor[:]
            total = zlib.crc32(name.encode() + row.float().numpy().tobytes(), total)
    return total


@contextmanager
def _opened(folder: Path) -> Iterator[dict[str, Any]]:
    """Each stored tensor, to be read by slicing."""
    with ExitStack() as files:
        stored = {}
        for path in (folder / name for name in weight_files(folder)):
            try:
                file = files.enter_context(safe_open(path, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise InputError(f"Cannot read the weights in {path}: {error}") from error
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if not name.endswith("rotary_emb.inv_freq"):  # old files store this buffer
                    stored[name] = file.get_slice(name)
        yield stored


def in_buckets(tensors: Iterable[tuple[str, Tensor]], size: int) -> Iterator[dict[str, Tensor]]:
    """Of up to `size` bytes. A larger tensor goes alone."""
    bucket: dict[str, Tensor] = {}
    filled = 0
    for name, tensor in tensors:
        if bucket and filled + tensor.nbytes > size:
            yield bucket
            bucket, filled = {}, 0
        bucket[name] = tensor
        filled += tensor.nbytes
    yield bucket


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int) -> None:
    """Only one file's tensors are in memory at a time."""
    files: dict[str, str] = {}
    total = 0
    # An expert is a view of its stack, and safetensors refuses tensors that share memory.
    on_host = ((name, tensor.to("cpu", copy=tensor._is_view())) for name, tensor in tensors)
    for number, bucket in enumerate(in_buckets(on_host, file_bytes), start=1):
        path = folder / f"model-{number:05d}.safetensors"
        save_tensors(bucket, path)
        files |= dict.fromkeys(bucket, path.name)
        total += sum(tensor.nbytes for tensor in bucket.values())
    if number == 1:
        path.rename(folder / ONE_FILE)
    else:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    # safetensors makes it 0600. Its folder is new, and so shows the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
