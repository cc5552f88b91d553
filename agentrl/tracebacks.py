"""Saying in one line what a user's code raised, and where.

A worker may run in another Python, so this imports nothing but the standard library.
"""

from __future__ import annotations

import os
import traceback
from pathlib import Path

_STDLIB = str(Path(os.__file__).parent)


def raised(error: BaseException) -> str:
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    while getattr(error, "exceptions", None):  # a task group's
        error = error.exceptions[0]  # type: ignore[attr-defined]
        frames += [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    name, *bases = (kind.__name__ for kind in type(error).__mro__)
    if name != "ActionError" and "ActionError" in bases:  # only this text leaves a worker
        name = f"ActionError: {name}"
    return f"raised {name}: {error}{users_place(frames)}"


def users_place(frames: list[tuple[str, int]]) -> str:
    """The innermost frame that is neither a library's nor ours, or else the plugin's own."""
    ours = str(Path(__file__).parent) + os.sep
    watch = f"{ours}watchdog"
    called = frames[max((n for n, f in enumerate(frames) if f[0].startswith(watch)), default=0) :]
    foreign = [frame for frame in called if not frame[0].startswith((ours, "<frozen"))]
    written = [f for f in foreign if not f[0].startswith(_STDLIB) and "-packages" not in f[0]]
    foreign = [f for f in foreign if "-packages" in f[0]]
    installed = [f for f in foreign if Path(f[0]).parent == Path(foreign[0][0]).parent]
    if not (chosen := written or installed):
        return ""
    return f" ({Path(chosen[-1][0]).name}, line {chosen[-1][1]})"
