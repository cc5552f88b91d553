"""Bringing a new environment to where another stood: by its snapshot, or else by replay."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

from agentrl.config.playing import EnvConfig
from agentrl.env.outcomes import Outcome
from agentrl.env.pools import EnvHandle
from agentrl.env.running import RunningEnv, Snapshot
from agentrl.env.tasks.source import Task
from agentrl.episode import Action, Ending, EpisodeError
from agentrl.rollout.replay import differs, progress


class _Moment(NamedTuple):
    seen: Outcome
    snapshot: Snapshot | None = None


Trail = list[_Moment]
"""After `reset`, and after each `step`."""


class RecordedEnv(RunningEnv):
    def __init__(self, trail: Trail, config: EnvConfig, handle: EnvHandle) -> None:
        super().__init__(config, handle)
        self._trail = trail

    async def reset(self, task: Task) -> Outcome:
        return await self._noted(await super().reset(task))

    async def step(self, action: Action) -> Outcome:
        return await self._noted(await super().step(action))

    async def _noted(self, seen: Outcome) -> Outcome:
        """Any turn may be chosen later, so each gets a snapshot."""
        has_hook = not self._trail or self._trail[0].snapshot is not None
        snapshot = await self.snapshot() if has_hook and progress(seen) != "over" else None
        info = {name: _frozen(value) for name, value in seen.info.items()} if has_hook else {}
        self._trail.append(_Moment(replace(seen, info=info), snapshot))
        return seen


class RestoredEnv(RunningEnv):
    """It repeats the trail, and then plays on."""

    def __init__(
        self, trail: Trail, differences: list[str], config: EnvConfig, handle: EnvHandle
    ) -> None:
        super().__init__(config, handle)
        self._trail, self._differences, self._turn = trail, differences, 0
        self._snapshot = trail[-1].snapshot

    async def reset(self, task: Task) -> Outcome:
        seen = await super().reset(task)
        if self._snapshot is None:
            return self._compared(seen)
        await self.restore(self._snapshot)
        return self._trail[0].seen

    async def step(self, action: Action) -> Outcome:
        self._turn += 1
        if self._turn >= len(self._trail):
            return await super().step(action)
        if self._snapshot is None:
            return self._compared(await super().step(action))
        return self._trail[self._turn].seen

    def _compared(self, now: Outcome) -> Outcome:
        saved = self._trail[self._turn].seen
        if difference := differs(
            f"after turn {self._turn}" if self._turn else "at the start",
            observation=(saved.observation, now.observation),
            state=(saved.state, now.state),
            reward=(saved.reward, now.reward),
            game=(progress(saved), progress(now)),
        ):
            self._differences.append(difference)
            raise EpisodeError(Ending.ENV_ERROR, difference)
        return now


def _frozen(value: Any) -> Any:
    """The environment may go on changing it, and a branch must not see its root's future."""
    try:
        return copy.deepcopy(value)
    except Exception:  # such as a connection, of which an episode keeps only a note
        return value
