"""Tensors as a PyTorch distributed checkpoint, which any number of ranks can read back."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save


def save_state(state: dict[str, Tensor], folder: Path, alone: bool) -> None:
    with _as_os_errors():
        save(state, checkpoint_id=folder, no_dist=alone)


def load_state(state: dict[str, Tensor], folder: Path, alone: bool) -> None:
    with _as_os_errors():
        load(state, checkpoint_id=folder, no_dist=alone)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:  # a BaseException that wraps each rank's error
            cause, _ = next(iter(error.failures.values()))
            raise OSError(f"checkpoint files: {cause}") from cause
