"""Where a step's episodes come from: the model's play, a teacher's, or a file of chats."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean

from agentrl.episode import Episode, Group, Turn
from agentrl.errors import InputError, RunError
from agentrl.metrics.failures import FailureWatch
from agentrl.metrics.statistics import failure_causes, step_metrics
from agentrl.rollout.policies import TeacherPolicy
from agentrl.rollout.scheduler import Scheduler, steps_ahead
from agentrl.rollout.written_chats import written_turns
from agentrl.run.runtime import Runtime
from agentrl.run.setup import RunSetup
from agentrl.store.saved_run import Metrics

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    """To train on."""
    episodes: list[Episode]
    """To store: also those that failed or were dropped."""
    metrics: Metrics


Source = Callable[[int, int], Awaitable[Batch]]
"""Gives the batch of a step, when told the version of the weights that the engine has."""
Take = Callable[[int], Awaitable[list[Group]]]


@asynccontextmanager
async def open_source(runtime: Runtime) -> AsyncIterator[Source]:
    setup, rollout = runtime.setup, runtime.setup.recipe.rollout
    if setup.chats is not None:
        yield _ChatFile(runtime)
        return
    if setup.command == "train":
        source: Callable[..., Awaitable[Batch]] = partial(_from_play, FailureWatch(rollout))
        policy, size = runtime.model_policy(rollout, trains=True), rollout.group_size
    else:
        skill = setup.recipe.sft.skill
        policy = TeacherPolicy(runtime.chat, 1.0 if skill is None else skill)
        source, size = _from_teacher, 1
    loop = setup.agent_loop(partial(runtime.conversations, policy=policy), runtime.display.advance)
    scheduler = Scheduler(loop.play, setup.tasks, setup.tasks_per_step, size, rollout.concurrency)
    async with aclosing(scheduler):
        yield partial(source, runtime, scheduler)


async def _from_play(
    failures: FailureWatch, runtime: Runtime, scheduler: Scheduler, step: int, version: int
) -> Batch:
    recipe = runtime.setup.recipe
    ahead = steps_ahead(step, version, recipe.rollout.max_staleness, runtime.setup.steps)

    async def take(count: int) -> list[Group]:
        runtime.display.phase("Playing", count * recipe.rollout.group_size)
        for group in (groups := await scheduler.take(count, step, ahead)):
            runtime.setup.charge_cuts(group)
        return groups

    scheduler.seconds = 0
    groups, episodes = await _fill(runtime.setup, take, step, runtime.setup.worth_training)
    failures.check(step, episodes)
    assert runtime.engine is not None
    counters = asdict(runtime.engine.take_counters())
    turns = [turn for group in groups for ep in group if not ep.failed for turn in ep.turns]
    lags = [version - turn.policy_version for turn in turns if turn.policy_version is not None]
    metrics = step_metrics(episodes) | {
        "groups": len(groups),
        "time/sampling": scheduler.seconds,
        "staleness": fmean(lags or [0]),
        "staleness_max": max(lags, default=0),
        **{f"engine/{name}": count for name, count in counters.items()},
    }
    return Batch(groups, episodes, metrics)


async def _from_teacher(runtime: Runtime, scheduler: Scheduler, step: int, version: int) -> Batch:
    def take(count: int) -> Awaitable[list[Group]]:
        runtime.display.phase("Playing", count)
        return scheduler.take(count, step, steps_ahead=0)

    groups, episodes = await _fill(runtime.setup, take, step, list)
    return Batch(groups, episodes, step_metrics(episodes))


async def _fill(
    setup: RunSetup, take: Take, step: int, select: Callable[[list[Group]], list[Group]]
) -> tuple[list[Group], list[Episode]]:
    """Play until a step's groups are usable, or the refills are used up."""
    stream, wanted = setup.tasks, setup.tasks_per_step
    played: list[Group] = []
    usable: list[Group] = []
    for _ in range(1 + setup.recipe.rollout.max_refills):
        if len(usable) >= wanted or stream.exhausted:
            break
        played += await take(wanted - len(usable))
        usable = select([group for group in played if not all(ep.failed for ep in group)])
    episodes = [episode for group in played for episode in group]
    causes = failure_causes(episodes)
    flat = sum(not episode.failed for episode in episodes)
    # The few tasks that end the last epoch may all be unusable, and that is no reason to fail.
    if not usable and not (stream.exhausted and len(played) <= wanted and step > 1):
        hint = f"  {flat} dropped: their groups earned alike (advantage.drop_flat_groups)"
        lines = [f"Step {step} has nothing to train on after {len(episodes)} episodes:", causes]
        raise RunError("\n".join(filter(None, [*lines, hint if flat else ""])))
    if causes:
        _log.warning("Episodes failed in step %d:\n%s", step, causes)
    return usable, episodes


class _ChatFile:
    def __init__(self, runtime: Runtime) -> None:
        assert runtime.setup.chats is not None
        self._runtime, self._chats = runtime, runtime.setup.chats
        self._keep_reasoning = runtime.setup.make_agent().keep_reasoning
        for line in self._chats:  # so that a bad chat stops the run now, not hours in
            self._turns(line)

    async def __call__(self, step: int, version: int) -> Batch:
        setup = self._runtime.setup
        episodes = [
            Episode(
                env_id=None,
                task=task.row,
                seed=task.seed,
                split="train",
                step=step,
                group=task.number,
                turns=self._turns(task.row["line"]),
            )
            for task in setup.tasks.take(setup.recipe.sft.batch_size)
            if task.row is not None
        ]
        metrics = step_metrics(episodes) | {"reward": None}
        return Batch([[episode] for episode in episodes], episodes, metrics)

    def _turns(self, line: int) -> list[Turn]:
        place, limit = (
            f"{self._runtime.setup.recipe.sft.chats}, line {line}",
            self._runtime.max_context,
        )
        try:
            turns = written_turns(self._chats[line], self._runtime.chat, self._keep_reasoning)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        tokens = max(turn.context_length + len(turn.sampled_ids) for turn in turns)
        if tokens > limit:
            raise InputError(f"{place}: {tokens} tokens, past rollout.max_context ({limit}).")
        return turns
