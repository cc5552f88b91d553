"""The thread that does all of a run's tensor work."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

import torch

from agentrl.errors import RunError
from agentrl.model.devices import malloc

P = ParamSpec("P")
T = TypeVar("T")

# CUDA, Ascend and torch's CPU allocator each raise a RuntimeError in words of their own.
_NO_MEMORY = re.compile("out of memory|can't allocate memory", re.IGNORECASE)


def explaining_memory(job: Callable[[], T]) -> T:
    try:
        return job()
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RunError) or not (
            isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
        ):
            raise
        raise RunError(
            f"The device is out of memory. {str(error)[:300]}\n"
            "Lower trainer.micro_batch_tokens, engine.cache_tokens or rollout.concurrency, or use "
            "trainer.activation_checkpointing, trainer.offload or more ranks. With those changes, "
            "the same command resumes. --dry-run estimates the need."
        ) from error


class ComputeThread(ThreadPoolExecutor):
    """Keeps the event loop free, and runs jobs whole and in order even if their caller leaves.

    There is one, because each thread that calls torch gets its own OpenMP team, and teams compete.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1, thread_name_prefix="agentrl-compute")
        if not torch.accelerator.is_available():
            malloc.keep_freed_memory()  # before the thread starts, and is given an arena

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        malloc.return_freed_memory()

    def submit(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(explaining_memory, partial(job, *args, **kwargs))

    async def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self.submit(job, *args, **kwargs))
