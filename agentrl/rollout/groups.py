"""How the episodes of one task are played."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol, TypeVar, overload

from agentrl.env.tasks.source import Task
from agentrl.episode import Episode, Group

T = TypeVar("T")

Play = Callable[[Task, int, int], Awaitable[Episode]]
"""Plays the episode of a task with this index, for this step."""


class PlayEpisode(Protocol):
    @overload
    async def __call__(self, index: int, /) -> Episode:
        """Plays the task's episode of this index once there is room."""

    @overload
    async def __call__(self, index: int, play: Callable[[Task, int, int], Awaitable[T]], /) -> T:
        """The same with `play`, which may give more than one."""


PlayGroup = Callable[[Task, PlayEpisode], Awaitable[Group]]
"""One whose episodes depend on each other sets their `role` or `parent`."""


def independently(size: int) -> PlayGroup:
    async def play_group(task: Task, play: PlayEpisode) -> Group:
        return await all_of(asyncio.create_task(play(index)) for index in range(size))

    return play_group


async def all_of(tasks: Iterable[asyncio.Task[T]]) -> list[T]:
    """Their results in order. However this ends, none of them is still running."""
    running = list(tasks)
    try:
        return await asyncio.gather(*running)
    finally:
        await cancel_all(running)


async def cancel_all(tasks: list[asyncio.Task[T]]) -> None:
    for task in tasks:
        if not task.cancelling():  # twice would cut an environment's `close` short
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
