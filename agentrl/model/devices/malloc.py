"""Tuning glibc's allocator for training on a CPU."""

import ctypes
import platform

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -3, -4, -8


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, which then clears each page again on its use.

    This holds for the whole process. Threads that start later gain most, since they share the one
    arena that can grow without limit.
    """
    _set_malloc({_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_TOP_PAD: 2**26})


def return_freed_memory() -> None:
    """Now and from now on. The thresholds are those that glibc itself would have risen to."""
    _set_malloc({_M_MMAP_MAX: 2**16, _M_TOP_PAD: 2**17})
    _set_malloc({_M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26})
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc(settings: dict[int, int]) -> None:
    if _HAS_GLIBC:
        for setting in settings.items():
            ctypes.CDLL(None).mallopt(*setting)
