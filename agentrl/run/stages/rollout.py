"""Stage 1: from tasks to groups of episodes, played by the model, a teacher or a file of chats."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial

from agentrl.env.tasks.source import Task
from agentrl.episode import Group, by_role, played
from agentrl.errors import InputError, RunError
from agentrl.metrics.failures import FailureWatch
from agentrl.metrics.statistics import failure_causes, forfeit_causes
from agentrl.rollout.branching import branched
from agentrl.rollout.conversations import Model
from agentrl.rollout.groups import Play, PlayEpisode, PlayGroup, independently
from agentrl.rollout.loop import AgentLoop
from agentrl.rollout.oversampling import UsableRate, most_started
from agentrl.rollout.policies import Policy, TeacherPolicy
from agentrl.rollout.scheduler import Scheduler, steps_ahead
from agentrl.rollout.sft.written_chats import WrittenChats
from agentrl.run.runtime import Runtime
from agentrl.run.stages.arguments import GivenTasks, numbered_tasks
from agentrl.store.saved_run import Metrics

Keep = Callable[[Group], bool]
_log = logging.getLogger(__name__)


class Rollouts:
    """A step may have several. All that they play is kept until its update, to be stored."""

    def __init__(self, runtime: Runtime, given_tasks: int = 0, rate: Sequence[float] = ()) -> None:
        self._runtime, self._setup = runtime, runtime.setup
        self._limits, self._is_rl = self._setup.recipe.rollout, self._setup.command == "train"
        self._size = self._limits.group_size if self._is_rl else 1
        play_group = _group_player(runtime) if self._is_rl else _demonstrations(runtime)
        self.scheduler = Scheduler(_player(runtime), play_group, runtime.concurrency)
        self._staleness = self._limits.max_staleness if self._is_rl else 0
        self._tries = 1 + self._limits.max_refills
        self._oversamples = self._is_rl and runtime.capacity is not None
        self.rate = UsableRate(*rate)
        self._failures, self._gave_back = FailureWatch(self._limits), False
        self.given_tasks = given_tasks
        """How many tasks the user has passed in the whole run."""
        self.begin_step()

    def begin_step(self) -> None:
        self.has_begun = False
        self.played: list[Group] = []
        self.seconds = defaultdict[str, float](float, {"time/syncing": 0})
        """What the step has taken so far, by cause."""
        self.counts = Counter[str]()
        self._probe_gap: float | None = None

    async def play(
        self, step: int, version: int, tasks: GivenTasks | None = None, keep: Keep | None = None
    ) -> list[Group]:
        """If it raises, its tasks have been given back."""
        source, started = self._setup.tasks, time.monotonic()
        own = None if tasks is None else numbered_tasks(self._setup, tasks, self.given_tasks)
        tasks_before, rate_before, engine = source.state(), self.rate, self._runtime.engine
        if self._gave_back and engine is not None:
            engine.take_counters()  # they are of episodes that no step has
        self._gave_back = False
        try:
            if own is None:
                groups, kept, rounds = await self._fill(step, version, keep or self._worth_training)
            else:
                self._runtime.display.phase("Playing", len(own) * self._size)
                groups, rounds = await self._groups(own, step), 1
                kept = _kept(groups, keep or self._worth_training)
            self._check(step, groups, has_nothing=not kept and own is None and keep is None)
            # Too stale for the next step. Their tasks were never taken, so they come again.
            cancelled = await self.scheduler.cancel_older(step - self._staleness)
        except BaseException:
            source.restore(tasks_before)
            self.rate, self._gave_back = rate_before, True
            await self.scheduler.aclose()
            raise
        finally:
            sampling_seconds = self.scheduler.take_seconds()
        if own is None:
            self._start_next_steps(step, version)
        self.has_begun = True
        self.played += groups
        self.given_tasks += len(own or ())
        self.seconds["time/waiting"] += time.monotonic() - started
        if self._is_rl and engine is not None:
            counters = asdict(engine.take_counters())
            self._probe_gap = counters.pop("probe_gap")
            # The engine's own count has those of later steps, and an evaluation resets it.
            counters["sampled_tokens"] = sum(ep.sampled_tokens for group in groups for ep in group)
            counters |= {"rounds": rounds, "cancelled_groups": cancelled}
            self.counts.update({f"engine/{name}": count for name, count in counters.items()})
            self.counts.update({"time/sampling": sampling_seconds})
        return kept

    @property
    def ahead(self) -> int:
        """No task that is in play between steps is further than this past the taken ones."""
        steps = self._staleness and 1 + self._staleness
        return most_started(self._setup.tasks_per_step * steps, self._tries)

    def metrics(self) -> Metrics:
        return {**self.counts, "engine/probe_gap": self._probe_gap} if self._is_rl else {}

    async def _fill(
        self, step: int, version: int, keep: Keep
    ) -> tuple[list[Group], list[Group], int]:
        """Take tasks in order until a step's groups are usable, or the refills are used up.

        What is started early changes how long that takes, and never which tasks are taken.
        Returns all groups, the usable ones, and how often it had to start groups and wait for them.
        """
        source, wanted = self._setup.tasks, self._setup.tasks_per_step
        later = wanted * self._steps_ahead(step, version)
        groups, kept, rounds = list[Group](), list[Group](), 0
        self.rate = self.rate.faded()
        for tries in range(self._tries, 0, -1):
            if not (needed := source.peek(wanted - len(kept))):
                break
            now, count = self.rate.demand(len(needed), tries), len(needed)
            if is_new := not self.scheduler.has_started(needed):
                rounds, count = rounds + 1, now.most if self._oversamples else count
            if is_new or not groups:
                self._runtime.display.phase("Playing", count * self._size)
            if later:
                count = max(count, now.least + self.rate.demand(later, self._tries).least)
            self.scheduler.start(source.peek(count), step, version)
            groups += (new := await self._groups(source.take(len(needed)), step))
            kept += (usable := _kept(new, keep))
            self.rate = self.rate.after(len(usable), len(new))
        return groups, kept, rounds

    def _start_next_steps(self, step: int, version: int) -> None:
        """All that the next step may need, but of later ones little that could grow too stale."""
        if ahead := self._steps_ahead(step, version):
            wanted = self._setup.tasks_per_step
            next_step = self.rate.demand(wanted, self._tries).most
            count = max(next_step, self.rate.demand(wanted * ahead, self._tries).least)
            self.scheduler.start(self._setup.tasks.peek(count), step, version)

    def _steps_ahead(self, step: int, version: int) -> int:
        return steps_ahead(step, version, self._staleness, self._setup.steps)

    async def _groups(self, tasks: list[Task], step: int) -> list[Group]:
        groups = await self._runtime.watching_ranks(self.scheduler.play(tasks, step))
        for group in groups if self._is_rl else ():
            self._setup.charge_cuts(group)
        return groups

    def _worth_training(self, group: Group) -> bool:
        if not self._is_rl:
            return True
        member = self._setup.members[group[0].member]
        return not (member.recipe.advantage.drop_flat_groups and member.estimator.finds_flat(group))

    def _check(self, step: int, groups: list[Group], has_nothing: bool) -> None:
        episodes, whole = [ep for group in groups for ep in group], len(played(groups))
        causes = failure_causes(episodes)
        # The few tasks that end the last epoch may all be unusable, and that is no reason to fail.
        is_the_rest = self._setup.tasks.remaining == 0 and len(groups) <= self._setup.tasks_per_step
        if episodes and (has_nothing or not whole) and not (is_the_rest and step > 1):
            hint = f"  {whole} dropped: every advantage was 0 (advantage.drop_flat_groups)"
            heading = f"Step {step} has nothing to train on after {len(episodes)} episodes:"
            raise RunError("\n".join(filter(None, [heading, causes, hint if whole else ""])))
        if causes:
            _log.warning("Episodes failed in step %d:\n%s", step, causes)
        if forfeits := forfeit_causes(episodes):
            _log.warning("Episodes got their group's lowest reward in step %d:\n%s", step, forfeits)
        if self._is_rl and not self.has_begun:  # once a step
            self._failures.check(step, episodes)


def _kept(groups: list[Group], keep: Keep) -> list[Group]:
    verdicts = [(whole, keep(whole)) for group in groups if (whole := played([group]))]
    if any(verdict is None for _, verdict in verdicts):
        raise InputError("rollout: keep returned None. It must return True or False.")
    return [whole for whole, verdict in verdicts if verdict]


def _player(runtime: Runtime) -> Play:
    setup, recipe = runtime.setup, runtime.setup.recipe
    if setup.chats is not None:
        rest = setup.make_agent, runtime.max_context, recipe.sft.skip_unusable
        return WrittenChats(setup.chats, runtime.chat, *rest).play
    return setup.player(_model(runtime), runtime.display.advance)


def _model(runtime: Runtime) -> Model:
    policy: Policy
    recipe = runtime.setup.recipe
    if runtime.setup.command == "train":
        policy = runtime.model_policy(recipe.rollout, trains=True)
    else:
        policy = TeacherPolicy(runtime.chat, 1.0 if recipe.sft.skill is None else recipe.sft.skill)
    return partial(runtime.conversations, policy=policy)


def _demonstrations(runtime: Runtime) -> PlayGroup:
    if runtime.setup.chats is not None:
        return independently(1)
    return runtime.setup.group_player(_model(runtime), runtime.display.advance, size=1)


def _group_player(runtime: Runtime) -> PlayGroup:
    setup, limits = runtime.setup, runtime.setup.recipe.rollout
    play_group = setup.group_player(_model(runtime), runtime.display.advance, limits.group_size)
    if limits.branching is not None:
        loops = setup.loops(_model(runtime), runtime.display.advance)
        own = {name: loop for name, loop in loops.items() if isinstance(loop, AgentLoop)}
        play_group = branched(limits.branching, limits.group_size, own)

    async def judged(task: Task, play: PlayEpisode) -> Group:
        group = await play_group(task, play)
        if (judge := setup.members[task.member].judge) is not None:
            for peers in by_role(group):
                await judge.rank(peers)
        return group

    return judged
