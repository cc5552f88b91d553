"""Where a step's episodes come from: the model's play, a teacher's, or a file of chats."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial

from agentrl.advantages.credit import assign_advantages, has_signal
from agentrl.episode import Episode, Group, Turn
from agentrl.errors import InputError, RunError
from agentrl.rollout.conversations import OpenConversation
from agentrl.rollout.players import TeacherPlayer
from agentrl.rollout.written_chats import written_turns
from agentrl.run.statistics import Metrics, failure_causes, step_metrics
from agentrl.run.workbench import Workbench

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    """To train on."""
    episodes: list[Episode]
    """To store: also those that failed or were dropped."""
    metrics: Metrics


Source = Callable[[int], Awaitable[Batch]]


def make_source(bench: Workbench) -> Source:
    if bench.plan.command == "train":
        return partial(_from_play, bench)
    return partial(_from_teacher, bench) if bench.plan.chats is None else _ChatFile(bench)


async def _from_play(bench: Workbench, step: int) -> Batch:
    recipe = bench.plan.recipe

    def worth_training(groups: list[Group]) -> list[Group]:
        assign_advantages(groups, bench.plan.estimator)
        return [g for g in groups if has_signal(g) or not recipe.advantage.drop_flat_groups]

    bench.engine.take_counters()  # an evaluation's
    groups, episodes = await _fill(
        bench,
        bench.conversations(recipe.rollout),
        step,
        recipe.rollout.tasks_per_step,
        recipe.rollout.group_size,
        worth_training,
    )
    counters = asdict(bench.engine.take_counters())
    metrics = step_metrics(episodes) | {
        "groups": len(groups),
        "groups_with_signal": sum(map(has_signal, groups)),
        **{f"engine/{name}": count for name, count in counters.items()},
    }
    return Batch(groups, episodes, metrics)


async def _from_teacher(bench: Workbench, step: int) -> Batch:
    sft = bench.plan.recipe.sft
    teacher = TeacherPlayer(bench.chat, 1.0 if sft.skill is None else sft.skill)
    player = bench.conversations(bench.plan.recipe.rollout, teacher)
    groups, episodes = await _fill(bench, player, step, sft.batch_size, 1, list)
    return Batch(groups, episodes, step_metrics(episodes))


async def _fill(
    bench: Workbench,
    player: OpenConversation,
    step: int,
    wanted: int,
    size: int,
    select: Callable[[list[Group]], list[Group]],
) -> tuple[list[Group], list[Episode]]:
    """Play until `wanted` groups are usable, or the refills are used up."""
    loop, stream = bench.plan.agent_loop(player, bench.display.advance), bench.plan.tasks
    played: list[Group] = []
    usable: list[Group] = []
    for _ in range(1 + bench.plan.recipe.rollout.max_refills):
        tasks = stream.take(wanted - len(usable))
        if not tasks:
            break
        bench.display.phase("Playing", len(tasks) * size)
        played += await loop.play_groups(tasks, size, step)
        usable = select([group for group in played if not all(ep.failed for ep in group)])
    episodes = [episode for group in played for episode in group]
    causes = failure_causes(episodes)
    flat = sum(not episode.failed for episode in episodes)
    # The few tasks that end the last epoch may all be unusable, and that is no reason to fail.
    if not usable and not (stream.exhausted and len(played) <= wanted and step > 1):
        hint = f"  {flat} dropped: their groups had no advantage (advantage.drop_flat_groups)"
        lines = [f"Step {step} has nothing to train on after {len(episodes)} episodes:", causes]
        raise RunError("\n".join(filter(None, [*lines, hint if flat else ""])))
    if causes:
        _log.warning("Episodes failed in step %d:\n%s", step, causes)
    return usable, episodes


class _ChatFile:
    def __init__(self, bench: Workbench) -> None:
        assert bench.plan.chats is not None
        self._bench, self._chats = bench, bench.plan.chats
        self._keep_reasoning = bench.plan.make_agent().keep_reasoning
        for line in self._chats:  # so that a bad chat stops the run now, not hours in
            self._turns(line)

    async def __call__(self, step: int) -> Batch:
        plan = self._bench.plan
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
            for task in plan.tasks.take(plan.recipe.sft.batch_size)
            if task.row is not None
        ]
        metrics = step_metrics(episodes) | {"reward": None}
        return Batch([[episode] for episode in episodes], episodes, metrics)

    def _turns(self, line: int) -> list[Turn]:
        place, limit = f"{self._bench.plan.recipe.sft.chats}, line {line}", self._bench.max_context
        try:
            turns = written_turns(self._chats[line], self._bench.chat, self._keep_reasoning)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        tokens = max(turn.context_length + len(turn.sampled_ids) for turn in turns)
        if tokens > limit:
            raise InputError(f"{place}: {tokens} tokens, past rollout.max_context ({limit}).")
        return turns
