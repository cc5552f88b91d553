"""Writing a PyTorch distributed checkpoint, at once or while training goes on.

Each rank knows its part without asking the others, and the ranks meet only to make the index.
"""

import math
import os
import socket
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from agentrl.digests import new_digest
from agentrl.model.parallel import local, local_region
from agentrl.trainer.host_memory import available_bytes

Hashes = dict[str, str]
"""By file name."""

_SLOWEST_DISK = timedelta(days=1)


class Shard(NamedTuple):
    name: str
    dtype: torch.dtype
    whole_shape: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]


def own_shards(state: Mapping[str, Tensor], rank: int) -> dict[Shard, Tensor]:
    """Those that this rank writes. Ranks that hold the same shard take turns."""
    shards = {}
    for turn, (name, tensor) in enumerate(state.items()):
        if (own := local(tensor)).numel() and _has_turn(tensor, rank, turn):
            start = tuple(part.start for part in local_region(tensor))
            shards[Shard(name, own.dtype, tuple(tensor.shape), start, tuple(own.shape))] = own
    return shards


def room_for_copies(state: Mapping[str, Tensor], free_bytes: float) -> float:
    """Half of what would be left on the host, were the state parked there too."""
    return (free_bytes - sum(local(each).nbytes for each in state.values() if not each.is_cpu)) / 2


def within(shards: Mapping[Shard, Tensor], room: float) -> set[Shard]:
    fitting = set()
    for shard, tensor in shards.items():
        if tensor.nbytes <= room:
            fitting.add(shard)
            room -= tensor.nbytes
    return fitting


def _has_turn(tensor: Tensor, rank: int, turn: int) -> bool:
    if not isinstance(tensor, DTensor):
        return rank == 0
    mesh, copy, copies = tensor.device_mesh, 0, 1
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            copy = copy * mesh.size(axis) + mesh.get_local_rank(axis)
            copies *= mesh.size(axis)
    # A mesh without the first rank repeats the one that has it.
    return copy == turn % copies and int(mesh.mesh.min()) == 0


class StateWriter:
    """All ranks call it alike, and each gets the hashes of all files, or any rank's OSError."""

    def __init__(self, alone: bool) -> None:
        self._alone, self._rank = alone, 0 if alone else dist.get_rank()
        self._thread = ThreadPoolExecutor(1, "agentrl-checkpoint")
        self._under_way: list[Future[Hashes]] = []

    def write(self, state: Mapping[str, Tensor], folder: Path) -> Hashes:
        wait(self._under_way)
        return self._begin(state, folder, room=0)()

    def start(self, state: Mapping[str, Tensor], folder: Path) -> Future[Hashes]:
        """Once this returns, the tensors may change. What the host cannot spare memory for has
        been written, and the rest is copied."""
        wait(self._under_way)
        room = room_for_copies(state, available_bytes() / self._neighbours)
        self._under_way = [self._thread.submit(self._begin(state, folder, room))]
        return self._under_way[0]

    def close(self) -> None:
        self._thread.shutdown()

    def _begin(
        self, state: Mapping[str, Tensor], folder: Path, room: float
    ) -> Callable[[], Hashes]:
        group, copies = self._group, deque[tuple[Shard, Tensor]]()
        file = _RankFile(folder / f"__{self._rank}_0.distcp")
        later = within(shards := own_shards(state, self._rank), room)
        for shard, tensor in shards.items():
            if shard in later:
                copies.append((shard, tensor.to("cpu", copy=True)))
            else:  # of a view, torch would save all that it is a view of
                is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
                file.add(shard, tensor.to("cpu", copy=is_view))
        sizes = {name: tensor.numel() for name, tensor in state.items()}

        def finish() -> Hashes:
            while copies:  # each is freed as soon as it is written
                file.add(*copies.popleft())
            parts: list[Any] = [own := file.close()] * (group.size() if group else 1)
            if group:
                dist.gather_object(own, None if self._rank else parts, 0, group)
            outcome = [None if self._rank else _write_index(folder, parts, sizes)]
            if group:
                dist.broadcast_object_list(outcome, 0, group)
            if isinstance(outcome[0], Exception):
                raise outcome[0]
            return cast(Hashes, outcome[0])

        return finish

    @cached_property
    def _group(self) -> Any:
        """Its own, since training's collectives go on meanwhile."""
        return None if self._alone else dist.new_group(backend="gloo", timeout=_SLOWEST_DISK)

    @cached_property
    def _neighbours(self) -> int:
        """The ranks that share this machine's memory."""
        if self._alone:
            return 1
        hosts = [socket.gethostname()] * dist.get_world_size()
        dist.all_gather_object(hosts, socket.gethostname(), self._group)
        return hosts.count(socket.gethostname())


@dataclass
class _Part:
    """What a rank has written."""

    file: str
    places: dict[Shard, range] = field(default_factory=dict)
    digest: str = ""
    error: OSError | None = None


class _RankFile:
    """It keeps an error for the end: the others wait for this rank, and torch would hide it."""

    def __init__(self, path: Path) -> None:
        self._part, self._digest, self._size = _Part(path.name), new_digest(), 0
        self._file: BinaryIO | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb")
        except OSError as error:
            self._part.error = error

    def add(self, shard: Shard, tensor: Tensor) -> None:
        if self._part.error is None:
            start = self._size
            torch.save(tensor, cast(BinaryIO, self))
            self._part.places[shard] = range(start, self._size)

    def write(self, data: memoryview) -> None:
        try:
            if self._file and self._part.error is None:
                self._size += self._file.write(data)
                self._digest.update(data)
        except OSError as error:
            self._part.error = error

    def flush(self) -> None:
        pass

    def close(self) -> _Part:
        try:
            if self._file:
                with self._file:
                    self._file.flush()
                    os.fsync(self._file.fileno())
        except OSError as error:
            self._part.error = self._part.error or error
        self._part.digest = self._digest.hexdigest()
        return self._part


def _write_index(folder: Path, parts: list[_Part], sizes: Mapping[str, int]) -> Hashes | Exception:
    tensors: dict[str, Any] = {}
    results, written = [], Counter[str]()
    for part in parts:
        if part.error is not None:
            return part.error
        for (name, dtype, whole_shape, start, shape), place in part.places.items():
            if name not in tensors:
                kind = metadata.TensorProperties(dtype)
                tensors[name] = metadata.TensorStorageMetadata(kind, torch.Size(whole_shape), [])
            chunks, stored = tensors[name].chunks, _StorageInfo(part.file, place.start, len(place))
            index = metadata.MetadataIndex(name, start, len(chunks))
            results.append(WriteResult(index, len(place), stored))
            chunks.append(metadata.ChunkStorageMetadata(torch.Size(start), torch.Size(shape)))
            written[name] += math.prod(shape)
    if uneven := [name for name, size in sizes.items() if written[name] != size]:
        return RuntimeError(f"The ranks' shards do not make up {uneven[0]}.")
    try:
        whole = metadata.Metadata(tensors, planner_data={name: (name,) for name in tensors})
        FileSystemWriter(folder).finish(whole, [results])
    except OSError as error:
        return error
    return {part.file: part.digest for part in parts}
