"""Hashes that show a change or damage. They are fast, and no defence against forgery."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

_HASH: Any = xxhash.xxh3_64


def new_digest() -> Any:
    """For bytes as they are written. It gives what `file_digest` does."""
    return _HASH()


def digest_of(texts: Iterable[str]) -> str:
    total = _HASH()
    for text in texts:
        total.update(text.encode(errors="replace") + b"\0")
    return str(total.hexdigest())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, _HASH).hexdigest())


def file_digests(paths: Iterable[Path]) -> dict[str, str]:
    """By name."""
    files = list(paths)
    try:
        with ThreadPoolExecutor(8) as threads:
            found = list(threads.map(file_digest, files))
    except RuntimeError:  # no thread starts while Python exits, when a forgotten Session saves
        found = list(map(file_digest, files))
    return {path.name: digest for path, digest in zip(files, found, strict=True)}
