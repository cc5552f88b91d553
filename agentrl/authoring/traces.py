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
class Trace:
    """One episode without a model: its actions, and what each call returned."""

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


Chooser = Callable[[Trace, RunningEnv], Awaitable[Action | None]]
"""The next action, or None to stop."""


@dataclass(frozen=True)
class Tracer:
    setup: EnvSetup
    watch: StallWatch

    async def guess(self, task: Task, attempt: int) -> Trace:
        rng = Random(derive_seed(task.seed, attempt))

        async def choose(trace: Trace, env: RunningEnv) -> Action:
            return plausible_action(task, trace.seen, rng)

        return await self._whole(Trace(task), choose)

    async def follow_teacher(self, task: Task, skill: float = 1, attempt: int = 0) -> Trace:
        async def choose(trace: Trace, env: RunningEnv) -> Action:
            return await env.demonstrate(skill, derive_seed(task.seed, len(trace.actions), attempt))

        return await self._whole(Trace(task, by_teacher=True), choose)

    async def follow(self, task: Task, actions: list[Action], judged: bool = True) -> Trace:
        return await self._whole(Trace(task), _in_order(actions), judged)

    async def replay_together(self, *originals: Trace) -> list[Trace]:
        """Call by call in turns, as a run's episodes are played."""
        copies = [Trace(original.task) for original in originals]
        playing = [
            self._calls(copy, _in_order(original.actions))
            for copy, original in zip(copies, originals, strict=True)
        ]
        while playing:
            playing = [calls for calls in playing if await anext(calls, False)]
        return copies

    async def _whole(self, trace: Trace, choose: Chooser, judged: bool = True) -> Trace:
        async with aclosing(self._calls(trace, choose)) as calls:
            async for _ in calls:
                pass
        return await self._judged(trace) if judged else trace

    async def _calls(self, trace: Trace, choose: Chooser) -> AsyncGenerator[bool, None]:
        """Pauses after each call of `reset` or `step`."""
        max_turns = self.setup.recipe.rollout.max_turns

        async def next_action() -> Action | None:
            action = await choose(trace, env) if len(trace.actions) < max_turns else None
            trace.actions += [] if action is None else [action]
            self.watch.take()
            return action

        try:
            async with self.setup.instance() as env:
                self.watch.take()
                async for seen in env.outcomes(trace.task, next_action):
                    trace.seen.append(seen)
                    trace.stalls.append(self.watch.take())
                    yield True
                if trace.actions and (env.is_out_of_steps or not trace.ended):
                    is_full = len(trace.actions) < max_turns and not trace.ended
                    trace.cut = Ending.CONTEXT_FULL if is_full else Ending.MAX_TURNS
                    trace.settlement = await env.settle(trace.cut)
        except EpisodeError as error:
            trace.error = error

    async def _judged(self, trace: Trace) -> Trace:
        if self.setup.judge is not None and trace.error is None and trace.actions:
            agent = self.setup.suited_to(trace.seen[0]).make_agent()
            episode = new_episode(self.setup.env, trace.task, index=0, step=0)
            for seen, action in zip(trace.seen, trace.actions, strict=False):
                move = await written_move(agent, agent.spell(action))
                add_turn(episode.turns, move, seen.observation)
            episode.final_observation = trace.seen[-1].observation
            try:
                await self.setup.judge.add_reward(episode)
            except EpisodeError as error:
                trace.error = error
            trace.judges_reward = episode.reward
        return trace


def _in_order(actions: list[Action]) -> Chooser:
    async def choose(trace: Trace, env: RunningEnv) -> Action | None:
        return next(iter(actions[len(trace.actions) :]), None)

    return choose
