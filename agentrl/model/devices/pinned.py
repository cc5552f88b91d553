"""Host memory that a device copies to and from at the link's full rate, while the host goes on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

# torch rounds each pinned block up to a power of two, so pieces are packed to fill those.
_LEAST_BLOCK_BYTES = 2**28
_ALIGNMENT = 512


@dataclass
class Block:
    places: dict[int, slice] = field(default_factory=dict)
    """Where each of its pieces lies, by that piece's number."""
    size: int = 0


def host_blocks(sizes: Sequence[int], pinned: bool) -> list[tuple[Block, Tensor]]:
    """Each with its memory."""
    return [(b, torch.empty(b.size, dtype=torch.uint8, pin_memory=pinned)) for b in pack(sizes)]


def pack(sizes: Sequence[int]) -> list[Block]:
    """Pieces of so many bytes, the largest first, each into the first block that has room."""
    blocks: list[Block] = []
    for number, size in sorted(enumerate(sizes), key=lambda piece: -piece[1]):
        block = next((b for b in blocks if b.size + size <= _capacity(b.size)), None)
        if block is None:
            blocks.append(block := Block())
        block.places[number] = slice(block.size, block.size + size)
        block.size += -(-size // _ALIGNMENT) * _ALIGNMENT
    return blocks


def _capacity(used: int) -> int:
    return max(_LEAST_BLOCK_BYTES, 1 << (used - 1).bit_length())
