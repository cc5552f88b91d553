"""Which groups are in play: those that a step waits for, and those started in case it will."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from agentrl.env.tasks.source import Task
from agentrl.episode import Group
from agentrl.rollout.groups import Play, PlayGroup, all_of, cancel_all


def steps_ahead(step: int, version: int, max_staleness: int, last_step: int) -> int:
    """How many steps after this one may be played by that version, and still be in bound."""
    return max(0, min(version + max_staleness + 1, last_step) - step)


class _Started(NamedTuple):
    group: asyncio.Task[Group]
    version: int
    """No older one samples any of it."""
    times: list[float]
    """When its episodes began and ended."""


class Scheduler:
    """Hands groups out in their tasks' order, however they finish.

    So a slow task is never passed over, and the task source's state is all that resuming needs.
    """

    def __init__(self, play: Play, play_group: PlayGroup, concurrency: int) -> None:
        self._play, self._play_group = play, play_group
        self._room = asyncio.Semaphore(concurrency)  # first come, first served
        self._in_play: dict[int, _Started] = {}
        self._times: list[float] = []

    def has_started(self, tasks: Iterable[Task]) -> bool:
        return all(task.number in self._in_play for task in tasks)

    def start(self, tasks: Iterable[Task], step: int, version: int = 0) -> None:
        """They go on until `play` takes them, or they are cancelled."""
        for task in tasks:
            if task.number not in self._in_play:
                group = asyncio.create_task(self._group(task, step, times := list[float]()))
                self._in_play[task.number] = _Started(group, version, times)

    async def play(self, tasks: Sequence[Task], step: int) -> list[Group]:
        """A group for each of `tasks`."""
        self.start(tasks, step)
        taken = [self._in_play.pop(task.number) for task in tasks]
        groups = await all_of(started.group for started in taken)
        self._times += (moment for started in taken for moment in started.times)
        for episode in (episode for group in groups for episode in group):
            episode.step = step
        return groups

    def take_seconds(self) -> float:
        """From the first start to the last end of the groups taken since the last call."""
        times, self._times = self._times, []
        return max(times, default=0) - min(times, default=0)

    async def cancel_older(self, version: int) -> int:
        """Finished or not, so that an episode's length decides nothing. Returns how many."""
        old = [number for number, started in self._in_play.items() if started.version < version]
        await self._cancel(old)
        return len(old)

    async def aclose(self) -> None:
        await self._cancel(list(self._in_play))

    async def _cancel(self, numbers: list[int]) -> None:
        await cancel_all([self._in_play.pop(number).group for number in numbers])

    async def _group(self, task: Task, step: int, times: list[float]) -> Group:
        return await self._play_group(task, partial(self._episode, task, step, times))

    async def _episode(
        self, task: Task, step: int, times: list[float], index: int, play: Any = None
    ) -> Any:
        """`PlayEpisode` has the types."""
        async with self._room:
            times.append(time.monotonic())
            episode = await (play or self._play)(task, index, step)
            times.append(time.monotonic())
            return episode
