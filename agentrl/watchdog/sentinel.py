"""A process that signals its parent past a deadline. A thread could not, without the GIL."""

import mmap
import os
import signal
import sys
import time

_POLL_SECONDS = 0.05
_POLLS_PER_STRIKE = 5
_STRIKES_TO_RESCUE, _STRIKES_TO_KILL = 40, 160


def _watch(parent: int, descriptor: int, interrupt: int, rescue: int) -> None:
    for meant_for_the_run in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(meant_for_the_run, signal.SIG_IGN)
    shared, last, polls = memoryview(mmap.mmap(descriptor, 8)).cast("d"), 0.0, 0
    while os.getppid() == parent:
        polls, last = polls if shared[0] == last else 0, shared[0]
        if time.monotonic() > last:
            strikes, is_between = divmod(polls, _POLLS_PER_STRIKE)
            if not is_between:
                special = {_STRIKES_TO_RESCUE: rescue, _STRIKES_TO_KILL: signal.SIGKILL}
                os.kill(parent, special.get(strikes, interrupt))
            polls += 1
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
