"""Reading and writing Hugging Face weight files. Tensors are renamed or cut, never rearranged."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from agentrl.errors import InputError
from agentrl.model.hf.hub import weight_files
from agentrl.model.parallel import local, local_region

HEAD = "lm_head.weight"

Region = tuple[slice, ...]


class Piece(NamedTuple):
    """A stored tensor: a whole weight, or some rows of one expert in a stack."""

    name: str
    expert: int | None = None
    rows: range = range(0)

    def of(self, weight: Tensor) -> Tensor:
        return (
            weight if self.expert is None else weight[self.expert, self.rows.start : self.rows.stop]
        )


class WeightNames(ABC):
    """Where a module's weights are in a model's files."""

    embedding, head = "model.embed_tokens.weight", HEAD

    @abstractmethod
    def stored_name(self, name: str) -> str: ...

    def adapter_name(self, name: str) -> str:
        """As the class in config.json's `architectures` has it in memory."""
        return self.stored_name(name)

    def pieces(self, name: str, shape: Sequence[int]) -> list[Piece]:
        return [Piece(self.stored_name(name))]

    def is_carried(self, name: str) -> bool:
        """Whether that stored tensor is no part of the module, and is passed on as it is."""
        return False

    def stored_as(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        return ((piece.name, piece.of(weight)) for piece in self.pieces(name, weight.shape))


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    with _opened(folder) as stored:
        return {name: tensor.get_shape() for name, tensor in stored.items()}


def stored_dtype(folder: Path) -> torch.dtype:
    """That of its largest tensor, since a config.json may name another or none."""
    with _opened(folder) as stored:
        largest = max(stored.values(), key=lambda tensor: math.prod(tensor.get_shape()))
        dtype: torch.dtype = largest[:1].dtype
        return dtype


def read_tensors(folder: Path, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    with _opened(folder) as stored:
        yield from ((name, stored[name][...]) for name in names)


def load_weights(
    weights: Mapping[str, Tensor], names: WeightNames, folder: Path, skip_head: bool = False
) -> None:
    """Read this rank's shard of each."""
    with reading_weights(weights, names, folder, skip_head) as fill:
        for name, weight in weights.items():
            fill(name, weight)


@contextmanager
def reading_weights(
    weights: Mapping[str, Tensor], names: WeightNames, folder: Path, skip_head: bool = False
) -> Iterator[Callable[[str, Tensor], None]]:
    """Yields what fills a tensor with a weight. Every tensor on either side must find its match."""
    head, embedding = names.head, names.embedding
    with _opened(folder) as everything:
        stored = {name: each for name, each in everything.items() if not names.is_carried(name)}
        if skip_head and embedding in stored:
            stored.pop(head, None)
            stored.pop(head.replace(".weight", ".bias"), None)
        tied_copy = None if HEAD in weights else stored.pop(head, None)
        if tied_copy is not None and embedding not in stored:
            stored[embedding], tied_copy = tied_copy, None
        pieces = [(p, w) for name, w in weights.items() for p in names.pieces(name, w.shape)]
        wanted = {piece.name for piece, _ in pieces}
        for name in stored.keys() - wanted:
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                stored |= _apart(name, stored.pop(name))
        if surplus := sorted(stored.keys() - wanted):
            raise InputError(
                f"{folder} holds {surplus[0]}, for which its config.json has no place. Either "
                "the config is another model's, or this layout of weights is not supported."
            )
        if missing := sorted(wanted - stored.keys()):
            raise InputError(f"{folder} lacks {len(missing)} tensors, among them {missing[0]}.")
        for piece, weight in pieces:
            shape = (
                list(weight.shape) if piece.expert is None else [len(piece.rows), weight.shape[2]]
            )
            if (found := stored[piece.name].get_shape()) != shape:
                raise InputError(
                    f"{folder}: {piece.name} has shape {found}, but config.json implies {shape}."
                )

        def fill(name: str, weight: Tensor) -> None:
            held, shard = local_region(weight), local(weight)
            for piece in names.pieces(name, weight.shape):
                region, target = _own_part(piece, held, shard)
                if not target.numel():
                    continue
                target.copy_(part := stored[piece.name][region])
                if piece.name == embedding and tied_copy and not part.equal(tied_copy[region]):
                    raise InputError(
                        f"{folder}: tie_word_embeddings is set, but {head} is different."
                    )

        yield fill


def _own_part(piece: Piece, region: Region, shard: Tensor) -> tuple[Region, Tensor]:
    """What this rank takes from the stored tensor, and where it goes."""
    if piece.expert is None:
        return region, shard
    (experts, held, columns), rows = region, piece.rows
    start, stop = max(held.start, rows.start), min(held.stop, rows.stop)
    if start >= stop or not experts.start <= piece.expert < experts.stop:
        return region, shard[:0]
    target = shard[piece.expert - experts.start, start - held.start : stop - held.start]
    return (slice(start - rows.start, stop - rows.start), columns), target


@dataclass(frozen=True)
class _Expert:
    """One projection in a stored stack, to be read as if it were stored alone."""

    stack: Any
    piece: Piece

    def get_shape(self) -> list[int]:
        return [len(self.piece.rows), self.stack.get_shape()[2]]

    def __getitem__(self, region: Region) -> Any:
        rows = self.piece.rows[region[0]]
        return self.stack[self.piece.expert, rows.start : rows.stop, region[1]]


def _apart(name: str, stack: Any) -> dict[str, _Expert]:
    """A stack of experts, as transformers 5 holds them in memory."""
    (experts, _, projection), (count, rows, _) = name.rpartition("."), stack.get_shape()
    pieces = expert_pieces(experts, count, projections_in(projection, rows))
    return {piece.name: _Expert(stack, piece) for piece in pieces}


def expert_pieces(experts: str, count: int, projections: Mapping[str, range]) -> list[Piece]:
    """Of a stack that is stored as a tensor for each expert and projection."""
    return [
        Piece(f"{experts}.{number}.{projection}.weight", number, rows)
        for number in range(count)
        for projection, rows in projections.items()
    ]


def projections_in(stack: str, rows: int) -> dict[str, range]:
    """Of a stack called gate_up_proj or down_proj, with the rows of each."""
    if stack == "down_proj":
        return {stack: range(rows)}
    return {"gate_proj": range(rows // 2), "up_proj": range(rows // 2, rows)}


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


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    # safetensors makes it 0600. Its folder is new, and so shows the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
