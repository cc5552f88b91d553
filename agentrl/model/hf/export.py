"""A model's weight files, dealt out among the ranks. Each holds one file's tensors at a time."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentrl.digests import file_digest
from agentrl.model.decoder import Decoder
from agentrl.model.hf.hub import INDEX, ONE_FILE
from agentrl.model.hf.weights import in_buckets, save_tensors

FILE_BYTES = 2**31


class WeightFile(NamedTuple):
    name: str
    tensors: dict[str, Tensor]
    """On the meta device."""


def plan_files(manifest: Mapping[str, Tensor], file_bytes: int) -> list[WeightFile]:
    buckets = list(in_buckets(manifest.items(), file_bytes))
    if len(buckets) == 1:
        return [WeightFile(ONE_FILE, buckets[0])]
    return [WeightFile(f"model-{n:05d}.safetensors", each) for n, each in enumerate(buckets, 1)]


def in_rounds(files: list[WeightFile], ranks: int) -> Iterator[list[WeightFile]]:
    """A file for each rank. They write together, since none can gather while another writes."""
    return (files[start : start + ranks] for start in range(0, len(files), ranks))


def export_weights(
    model: Decoder,
    folder: Path,
    dtype: torch.dtype,
    file_bytes: int = FILE_BYTES,
    scratch: bool = False,
) -> dict[str, str]:
    """All ranks call it, and get the files' hashes.

    `scratch` files are neither flushed nor hashed, and only the first rank needs to see `folder`.
    """
    rank, ranks = model.mesh.rank, model.mesh.degrees.ranks
    files = plan_files(manifest := model.manifest(dtype), file_bytes)
    gathered, outcome = model.whole_tensors(dtype), dict[str, Any]()
    for together in in_rounds(files, 1 if scratch else ranks):
        own = together[rank].tensors if rank < len(together) else {}
        count = sum(not model.names.is_carried(name) for file in together for name in file.tensors)
        # An expert is a view of its stack, and safetensors refuses tensors that share memory.
        held = {n: t.to("cpu", copy=t._is_view()) for n, t in islice(gathered, count) if n in own}
        held |= model.read_carried(own, torch.device("cpu"))
        try:
            if own:
                save_tensors(held, path := folder / together[rank].name)
                outcome |= {} if scratch else {path.name: _flushed_digest(path)}
        except OSError as error:  # the others would wait for this rank in their next gather
            outcome[together[rank].name] = error
        del held
    outcomes = model.mesh.from_all_ranks(outcome)
    hashes = {name: digest for each in outcomes for name, digest in each.items()}
    for failure in (each for each in hashes.values() if isinstance(each, OSError)):
        raise failure
    if rank == 0 and len(files) > 1:
        total = sum(tensor.nbytes for tensor in manifest.values())
        places = {name: file.name for file in files for name in file.tensors}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    return hashes


def _flushed_digest(path: Path) -> str:
    """Only this machine can flush the file, and it reads it back from its cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return file_digest(path)
