"""Seeds are derived, never drawn, so neither timing nor resuming can change one."""

from hashlib import blake2b


def derive_seed(*parts: int | str, bits: int = 63) -> int:
    digest = blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - bits)
