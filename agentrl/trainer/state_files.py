"""Tensors as a PyTorch distributed checkpoint, which any number of ranks can read back."""

import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from agentrl.digests import file_digests
from agentrl.errors import InputError

_IN_AN_INDEX = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|(Tensor|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo|torch\.serialization:_get_layout"
    r"|torch:(Size|b?float\d+|int\d+)|pathlib(\._local)?:PosixPath"
)


def save_state(state: dict[str, Tensor], folder: Path, alone: bool) -> dict[str, str]:
    """Returns the hashes of the ranks' files. Each reads back its own, while that is cached."""
    with _as_os_errors():
        save(state, checkpoint_id=folder, no_dist=alone)
    if alone:
        return {}
    of_each: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_each, file_digests(folder.glob(f"__{dist.get_rank()}_*.distcp")))
    return {name: digest for digests in of_each for name, digest in digests.items()}


def load_state(state: dict[str, Tensor], folder: Path, alone: bool, optional: str = "") -> None:
    """Tensors whose names begin with `optional` stay as they are, if it has none of them."""
    reader = _Reader(folder)
    stored = reader.read_metadata().state_dict_metadata
    if optional and not any(name.startswith(optional) for name in stored):
        state = {name: tensor for name, tensor in state.items() if not name.startswith(optional)}
    with _as_os_errors():
        load(state, storage_reader=reader, no_dist=alone)


class _Reader(FileSystemReader):
    """torch's own unpickles the index, and so runs any code in it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (path := Path(self.path, ".metadata")).open("rb") as file:
            try:
                index = _IndexUnpickler(file).load()
            except Exception as error:
                raise InputError(f"{path} is not a checkpoint's index: {error}") from error
        if not isinstance(index, Metadata):
            raise InputError(f"{path} is not a checkpoint's index.")
        return index


class _IndexUnpickler(pickle.Unpickler):
    """It leaves out BytesStorageMetadata, since those entries are pickles too."""

    def find_class(self, module: str, name: str) -> Any:
        if not _IN_AN_INDEX.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:  # a BaseException that wraps each rank's error
            cause, _ = next(iter(error.failures.values()))
            raise OSError(f"checkpoint files: {cause}") from cause
