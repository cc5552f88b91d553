"""Which groups are in play. With staleness 0 those of this step; above 0, the next steps' too."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from agentrl.env.tasks import Task
from agentrl.episode import Episode, Group
from agentrl.rollout.groups import Play, PlayGroup, all_of, cancel_all


def steps_ahead(step: int, version: int, max_staleness: int, last_step: int) -> int:
    """How many steps after this one may be played by that version, and still be in bound."""
    return max(0, min(version + max_staleness + 1, last_step) - step)


class Scheduler:
    """Hands groups out in their tasks' order, however they finish.

    So a slow task is never passed over, and the task source's state is all that resuming needs.
    """

    def __init__(self, play: Play, play_group: PlayGroup, concurrency: int) -> None:
        self._play, self._play_group = play, play_group
        self._room = asyncio.Semaphore(concurrency)  # first come, first served
        self._in_play: dict[int, asyncio.Task[Group]] = {}
        self._times: dict[int, list[float]] = {}
        self.seconds = 0.0
        """How long the groups that were taken were in play, added up over the calls of `play`."""

    async def play(
        self, tasks: Sequence[Task], step: int, upcoming: Sequence[Task] = ()
    ) -> list[Group]:
        """A group for each of `tasks`. Those of `upcoming` start too, and go on afterwards."""
        for task in (*tasks, *upcoming):
            if task.number not in self._in_play:
                self._in_play[task.number] = asyncio.create_task(self._group(task, step))
        try:
            groups = await all_of(self._in_play.pop(task.number) for task in tasks)
        finally:
            times = [moment for task in tasks for moment in self._times.pop(task.number, ())]
        self.seconds += max(times, default=0) - min(times, default=0)
        for episode in (episode for group in groups for episode in group):
            episode.step = step
        return groups

    async def aclose(self) -> None:
        await cancel_all(list(self._in_play.values()))
        self._in_play.clear()

    async def _group(self, task: Task, step: int) -> Group:
        return await self._play_group(task, partial(self._episode, task, step))

    async def _episode(
        self, task: Task, step: int, index: int, play: Play | None = None
    ) -> Episode:
        async with self._room:
            times = self._times.setdefault(task.number, [time.monotonic()])
            episode = await (play or self._play)(task, index, step)
            times.append(time.monotonic())
            return episode
