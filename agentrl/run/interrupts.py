"""Running a command's coroutine so that SIGINT and SIGTERM let it save first."""

import asyncio
import signal
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """A first signal cancels the work and ends in KeyboardInterrupt. A second acts as usual."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in _SIGNALS if in_main_thread}
    running: list[asyncio.Task[Any]] = []

    async def registered() -> T:
        running.append(asyncio.current_task())  # type: ignore[arg-type]
        return await work

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def cancel(number: int, frame: object) -> None:
        restore()
        if not running or running[0].done():
            raise KeyboardInterrupt
        print("Stopping. Whole steps are saved first.", file=sys.stderr)
        running[0].get_loop().call_soon_threadsafe(running[0].cancel)

    for number in usual:
        signal.signal(number, cancel)
    try:
        if not _inside_event_loop():
            return asyncio.run(registered())
        with ThreadPoolExecutor(1) as beside_the_notebook:
            return beside_the_notebook.submit(asyncio.run, registered()).result()
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        restore()


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
