"""Reading a PyTorch distributed checkpoint, on any number of ranks."""

import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load

from agentrl.errors import InputError

_IN_AN_INDEX = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(Metadata|MetadataIndex|StorageMeta|TensorProperties"
    r"|(Tensor|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING)"
    r"|torch\.distributed\.checkpoint\.filesystem:_StorageInfo|torch\.serialization:_get_layout"
    r"|torch:(Size|b?float\d+|int\d+)|pathlib(\._local)?:PosixPath"
)


def load_state(state: dict[str, Tensor], folder: Path, alone: bool, optional: str = "") -> None:
    """Tensors whose names begin with `optional` stay as they are, if it has none of them."""
    reader = StateReader(folder)
    stored = reader.read_metadata().state_dict_metadata
    if optional and not any(name.startswith(optional) for name in stored):
        state = {name: tensor for name, tensor in state.items() if not name.startswith(optional)}
    reader.load(state, alone)


class StateReader(FileSystemReader):
    """torch's own unpickles the index, and so runs any code in it. It also does so at each load."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (path := folder / ".metadata").open("rb") as file:
            try:
                index = _IndexUnpickler(file).load()
            except Exception as error:
                raise InputError(f"{path} is not a checkpoint's index: {error}") from error
        if not isinstance(index, Metadata):
            raise InputError(f"{path} is not a checkpoint's index.")
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index

    def load(self, state: dict[str, Tensor], alone: bool) -> None:
        with _as_os_errors():
            load(state, storage_reader=self, no_dist=alone)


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
