"""Writing so that a kill or a full disk leaves the old thing or the new, never a part."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM_BYTES = 2**16


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write a file or a folder at, and then moves that to `target`."""
    partial = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    _delete(partial)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        if target.is_dir():
            remove(target)
        partial.replace(target)
        _flush(target.parent)
    except Exception as error:
        # torch, safetensors and tokenizers each report a full disk in a way of their own.
        full = os.strerror(errno.ENOSPC)
        if full in str(error) or shutil.disk_usage(target.parent).free < _NO_ROOM_BYTES:
            raise OSError(errno.ENOSPC, full, str(target)) from error
        raise
    finally:
        _delete(partial)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8")


def remove(folder: Path) -> None:
    """Renames first, so that half a folder is never found under its name."""
    doomed = folder.with_name(f".{folder.name}.removed.partial")
    _delete(doomed)
    _delete(folder.replace(doomed))


def remove_leftovers(folder: Path) -> None:
    for path in folder.glob(".*.partial"):
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
