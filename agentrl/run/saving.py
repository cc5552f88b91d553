"""A run's checkpoints, of which one at a time may be written while it goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from agentrl.store.checkpoints import Checkpoints, Progress, write_manifest

WriteTensors = Callable[[Path], dict[str, str]]
"""It returns the hashes that it knows, by file name."""
StartWriting = Callable[[Path], Future[dict[str, str]]]


class Saver:
    """`tidy` is called with a checkpoint's step once that is whole, perhaps on another thread."""

    def __init__(
        self, checkpoints: Checkpoints, on_disk: Progress, tidy: Callable[[int], None]
    ) -> None:
        self._checkpoints, self._tidy = checkpoints, tidy
        self.on_disk = on_disk
        self.newest = on_disk
        """That of the last checkpoint that was begun."""
        self._thread = ThreadPoolExecutor(1, "agentrl-saver")
        self._under_way: Future[None] | None = None
        self._lock = threading.Lock()
        self._is_final = threading.Event()
        """Whether the newest checkpoint has all that the user's loop adds to its step."""

    def save(self, progress: Progress, write: WriteTensors) -> None:
        stack = ExitStack()
        folder = self._begin(progress, stack)
        self._finish(stack, folder, lambda: write(folder))

    def start(self, progress: Progress, start: StartWriting) -> None:
        """A loop with a state may yet change it, so its checkpoint counts only after `amend`."""
        with ExitStack() as stack:
            hashes = start(folder := self._begin(progress, stack))
            if progress.state:
                self._is_final.clear()
            self._under_way = self._thread.submit(
                self._finish, stack.pop_all(), folder, hashes.result
            )

    def amend(self, progress: Progress) -> None:
        """Of the newest checkpoint's step. From now on, that is never found without the change."""
        with self._lock:
            if 0 < progress.step == self.newest.step and progress != self.newest:
                if progress.step == self.on_disk.step:
                    self._checkpoints.amend(progress)
                    self.on_disk = progress
                self.newest = progress
        self._is_final.set()

    def wait(self) -> None:
        """For the one under way. Its failure is raised once, and its step can be saved again."""
        self._is_final.set()
        under_way, self._under_way = self._under_way, None
        if under_way is not None:
            under_way.result()

    def check(self) -> None:
        """As `wait`, if that would not wait."""
        if (under_way := self._under_way) is not None and under_way.done():
            self.wait()

    def close(self) -> None:
        self._is_final.set()
        self._thread.shutdown()

    def _begin(self, progress: Progress, stack: ExitStack) -> Path:
        assert self._under_way is None
        self.newest = progress
        self._is_final.set()
        return stack.enter_context(self._checkpoints.replacing(progress.step))

    def _finish(self, stack: ExitStack, folder: Path, hashes: Callable[[], dict[str, str]]) -> None:
        with stack:
            known = hashes()
            while not self._is_final.wait(1) and threading.main_thread().is_alive():
                pass  # Python's exit waits for this thread, even if nobody closes the session
            with self._lock:
                write_manifest(folder, self.newest, known)
                stack.close()
                self.on_disk = self.newest
        self._tidy(self.on_disk.step)
