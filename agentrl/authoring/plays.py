"""Playing an environment with made-up actions, and keeping all that happened."""

import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from random import Random

from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.made_up_actions import plausible_action
from agentrl.authoring.stalls import StallWatch
from agentrl.authoring.text_conversation import written_move
from agentrl.env.outcomes import Outcome
from agentrl.env.running import RunningEnv
from agentrl.env.tasks.source import Task
from agentrl.episode import Action, Ending, EpisodeError
from agentrl.rollout.loop import add_turn, new_episode
from agentrl.seeds import derive_seed


@dataclass
class Play:
    task: Task
    by_teacher: bool = False
    actions: list[Action] = field(default_factory=list)
    seen: list[Outcome] = field(default_factory=list)
    """From `reset`, and then from each action."""
    stalls: list[float] = field(default_factory=list)
    """For each of `seen`: the longest that its call held up the event loop."""
    error: EpisodeError | None = None
    cut: Ending | None = None
    """The limit that ended it. Actions that run out stand for a full context."""
    settlement: Outcome | None = None
    judges_reward: float = 0.0

    @property
    def unsettled(self) -> bool:
        return self.cut is not None and self.settlement is None

    @property
    def succeeded(self) -> bool | None:
        return next((seen.success for seen in self.seen[::-1] if seen.success is not None), None)

    @property
    def ended(self) -> bool:
        return self.seen[-1].terminated or self.seen[-1].truncated

    @property
    def reward(self) -> float:
        paid = (outcome.reward for outcome in (*self.seen, self.settlement) if outcome)
        return math.fsum([*paid, self.judges_reward])

    @property
    def failed_in_step(self) -> bool:
        return self.error is not None and 0 < len(self.seen) == len(self.actions)


Chooser = Callable[[Play, RunningEnv], Awaitable[Action | None]]
"""The next action, or None to stop."""


@dataclass(frozen=True)
class Player:
    setup: EnvSetup
    watch: StallWatch

    async def guess(self, task: Task, attempt: int) -> Play:
        rng = Random(derive_seed(task.seed, attempt))

        async def choose(play: Play, env: RunningEnv) -> Action:
            return plausible_action(task, play.seen, rng)

        return await self._whole(Play(task), choose)

    async def follow_teacher(self, task: Task, skill: float = 1, attempt: int = 0) -> Play:
        async def choose(play: Play, env: RunningEnv) -> Action:
            return await env.demonstrate(skill, derive_seed(task.seed, len(play.actions), attempt))

        return await self._whole(Play(task, by_teacher=True), choose)

    async def follow(self, task: Task, actions: list[Action], judged: bool = True) -> Play:
        return await self._whole(Play(task), _in_order(actions), judged)

    async def replay_together(self, *originals: Play) -> list[Play]:
        """Call by call in turns, as a run's episodes are played."""
        copies = [Play(original.task) for original in originals]
        playing = [
            self._calls(copy, _in_order(original.actions))
            for copy, original in zip(copies, originals, strict=True)
        ]
        while playing:
            playing = [calls for calls in playing if await anext(calls, False)]
        return copies

    async def _whole(self, play: Play, choose: Chooser, judged: bool = True) -> Play:
        async with aclosing(self._calls(play, choose)) as calls:
            async for _ in calls:
                pass
        return await self._judged(play) if judged else play

    async def _calls(self, play: Play, choose: Chooser) -> AsyncGenerator[bool, None]:
        """Pauses after each call of `reset` or `step`."""
        max_turns = self.setup.recipe.rollout.max_turns

        async def next_action() -> Action | None:
            action = await choose(play, env) if len(play.actions) < max_turns else None
            play.actions += [] if action is None else [action]
            self.watch.take()
            return action

        try:
            async with self.setup.instance() as env:
                self.watch.take()
                async for seen in env.outcomes(play.task, next_action):
                    play.seen.append(seen)
                    play.stalls.append(self.watch.take())
                    yield True
                if play.actions and (env.is_out_of_steps or not play.ended):
                    is_full = len(play.actions) < max_turns and not play.ended
                    play.cut = Ending.CONTEXT_FULL if is_full else Ending.MAX_TURNS
                    play.settlement = await env.settle(play.cut)
        except EpisodeError as error:
            play.error = error

    async def _judged(self, play: Play) -> Play:
        if self.setup.judge is not None and play.error is None and play.actions:
            agent = self.setup.suited_to(play.seen[0]).make_agent()
            episode = new_episode(self.setup.env, play.task, index=0, step=0)
            for seen, action in zip(play.seen, play.actions, strict=False):
                move = await written_move(agent, agent.spell(action))
                add_turn(episode.turns, move, seen.observation)
            episode.final_observation = play.seen[-1].observation
            try:
                await self.setup.judge.add_reward(episode)
            except EpisodeError as error:
                play.error = error
            play.judges_reward = episode.reward
        return play


def _in_order(actions: list[Action]) -> Chooser:
    async def choose(play: Play, env: RunningEnv) -> Action | None:
        return next(iter(actions[len(play.actions) :]), None)

    return choose
