"""Writing so that a kill or a full disk leaves the old thing or the new, never a part."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM_BYTES = 2**16


@contextmanager
def replacing(target: Path, is_own: Callable[[str], bool] = lambda name: True) -> Iterator[Path]:
    """Yields a path to write a file or a folder at, and then moves that to `target`.

    What an earlier folder holds that is neither written again nor `is_own` is carried over.
    """
    partial, old = (target.with_name(f".{target.name}{kind}.partial") for kind in ("", ".old"))
    target.parent.mkdir(parents=True, exist_ok=True)
    _delete(partial)
    try:
        yield partial
        if target.is_dir() and not target.is_symlink():
            ours = [
                p.name for p in target.iterdir() if is_own(p.name) or (partial / p.name).exists()
            ]
            shutil.copytree(
                target,
                partial,
                symlinks=True,
                ignore=lambda folder, _: ours if folder == str(target) else (),
                dirs_exist_ok=True,
            )
        for path in (*partial.rglob("*"), partial):
            if not path.is_symlink():
                _flush(path)
        if partial.is_dir() and os.path.lexists(target):
            _delete(old)
            target.replace(old)
        partial.replace(target)
        _flush(target.parent)
        _delete(old)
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


def clear_leftovers(folder: Path, own_names: str) -> None:
    """`own_names` is a pattern for what is written there."""
    for path in folder.glob(".*.partial"):
        if found := re.fullmatch(rf"\.({own_names})(?P<kind>\.old|\.removed)?\.partial", path.name):
            if found["kind"] == ".old" and not os.path.lexists(folder / found[1]):
                path.replace(folder / found[1])  # the kill came between two renames
            else:
                _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
