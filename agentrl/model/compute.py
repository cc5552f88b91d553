"""The thread that does all of a run's tensor work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class ComputeThread(ThreadPoolExecutor):
    """Keeps the event loop free, and runs jobs whole and in order even if their caller leaves.

    There is one, because each thread that calls torch gets its own OpenMP team, and teams compete.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1, thread_name_prefix="agentrl-compute")

    async def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(self.submit(partial(job, *args, **kwargs)))
