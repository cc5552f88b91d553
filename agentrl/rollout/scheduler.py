"""Which groups are in play. With staleness 0 those of this step; above 0, the next steps' too."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from agentrl.env.tasks import Task, TaskStream
from agentrl.episode import Episode, Group

Play = Callable[[Task, int, int], Awaitable[Episode]]
"""Plays the episode of a task with this index, for this step."""


def steps_ahead(step: int, version: int, max_staleness: int, last_step: int) -> int:
    """How many steps after this one may be played by that version, and still be in bound."""
    return max(0, min(version + max_staleness + 1, last_step) - step)


class Scheduler:
    """Hands groups out in their tasks' order, however they finish.

    So a slow task is never passed over, and the stream's position is all that resuming needs.
    """

    def __init__(
        self, play: Play, stream: TaskStream, tasks_per_step: int, size: int, concurrency: int
    ) -> None:
        self._play, self._stream = play, stream
        self._tasks_per_step, self._size = tasks_per_step, size
        self._room = asyncio.Semaphore(concurrency)  # first come, first served
        self._in_play: dict[int, list[asyncio.Task[Episode]]] = {}
        self._times: dict[int, list[float]] = {}
        self.seconds = 0.0
        """How long the groups that were taken were in play, added up over the calls of `take`."""

    async def take(self, count: int, step: int, steps_ahead: int) -> list[Group]:
        """The next groups. Those of `steps_ahead` more steps start too, and go on afterwards.

        Each step takes at least `tasks_per_step` groups, so none waits for more steps than that.
        """
        tasks = self._stream.take(count)
        for task in tasks + self._stream.peek(steps_ahead * self._tasks_per_step):
            if task.number not in self._in_play:
                self._in_play[task.number] = [
                    asyncio.create_task(self._play_one(task, index, step))
                    for index in range(self._size)
                ]
        playing = [episode for task in tasks for episode in self._in_play[task.number]]
        for episode in await asyncio.gather(*playing):
            episode.step = step
        times = [moment for task in tasks for moment in self._times.pop(task.number)]
        self.seconds += max(times, default=0) - min(times, default=0)
        return [[episode.result() for episode in self._in_play.pop(task.number)] for task in tasks]

    async def aclose(self) -> None:
        playing = [episode for group in self._in_play.values() for episode in group]
        for episode in playing:
            if not episode.cancelling():  # twice would cut its environment's `close` short
                episode.cancel()
        await asyncio.gather(*playing, return_exceptions=True)

    async def _play_one(self, task: Task, index: int, step: int) -> Episode:
        async with self._room:
            times = self._times.setdefault(task.number, [time.monotonic()])
            episode = await self._play(task, index, step)
            times.append(time.monotonic())
            return episode
