"""How much more memory this machine, or the container that we are in, can give."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# Versions 2 and 1: the limit, the counts, and those of them that cannot be reclaimed.
_CONTAINER = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)


def available_bytes() -> int:
    rooms = [int(psutil.virtual_memory().available)]
    for limit, counts, held in _CONTAINER:
        with suppress(OSError, ValueError):  # no such container, or its limit is "max"
            sizes = dict(line.split() for line in (_CGROUP / counts).read_text().splitlines())
            used = sum(int(sizes.get(name, 0)) for name in held)
            rooms.append(int((_CGROUP / limit).read_text()) - used)
    return min(rooms)
