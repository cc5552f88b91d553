"""A row's ids. With a row for each turn, whole copies would take memory quadratic in the turns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agentrl.model.attention import Ints, shared_length

_ID = np.dtype(">u4")  # big-endian, so that bytes sort as the ids do
_BLOCK_IDS = 256
_BLOCK_BYTES = _BLOCK_IDS * _ID.itemsize


@dataclass(frozen=True)
class TokenIds:
    blocks: tuple[bytes, ...] = ()
    """Full but for the last, so they sort as the ids do. Rows of an episode share the objects."""

    def __len__(self) -> int:
        if not self.blocks:
            return 0
        return _BLOCK_IDS * (len(self.blocks) - 1) + len(self.blocks[-1]) // _ID.itemsize

    def continued(self, kept: int, more: Sequence[int] = ()) -> "TokenIds":
        """The first `kept` of them, and then `more`."""
        full, rest = divmod(kept, _BLOCK_IDS)
        tail = self.blocks[full][: rest * _ID.itemsize] if rest else b""
        tail += np.array(more, _ID).tobytes()
        added = (tail[start : start + _BLOCK_BYTES] for start in range(0, len(tail), _BLOCK_BYTES))
        return TokenIds((*self.blocks[:full], *added))

    def shared_with(self, other: "TokenIds") -> int:
        """The length of what both start with."""
        for number, (ours, theirs) in enumerate(zip(self.blocks, other.blocks, strict=False)):
            if ours != theirs:
                return number * _BLOCK_IDS + shared_length(_array(ours), _array(theirs))
        return min(len(self), len(other))

    def array(self) -> Ints:
        return _array(b"".join(self.blocks))


def _array(packed: bytes) -> Ints:
    return np.frombuffer(packed, _ID).astype(np.int64)
