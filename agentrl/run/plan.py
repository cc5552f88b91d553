"""All that can be checked and read before a model loads, so that mistakes show at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agentrl.advantages.credit import assign_advantages, has_signal, recipe_estimator
from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.env.task_files import TaskTable, read_tasks
from agentrl.env.tasks import MixedStream, Task, TaskStream, evaluation_tasks
from agentrl.episode import Group, Message
from agentrl.errors import InputError
from agentrl.redaction import blanked_keys
from agentrl.rollout.agent import AgentFactory, agent_factory
from agentrl.rollout.conversations import Model
from agentrl.rollout.loop import Loop, MixLoop
from agentrl.rollout.written_chats import read_chats
from agentrl.run.members import Member, errors_naming, make_member
from agentrl.run.plugin_checks import construct
from agentrl.run.trackers import check_trackers

Command = Literal["train", "sft", "eval"]

_DEFAULT_STEPS = 100
_DEFAULT_EVAL_TASKS = 64


@dataclass(frozen=True)
class Plan:
    command: Command
    recipe: Recipe
    directory: Path
    members: dict[str | None, Member]
    """By `Task.member` and `Episode.member`. Empty for SFT on chats alone."""
    make_agent: AgentFactory
    """The recipe's own, which decides how a file's chats are shown."""
    chats: dict[int, list[Message]] | None
    task_files: list[TaskTable]
    tasks: TaskStream
    eval_tasks: list[Task]
    tasks_per_step: int
    steps: int

    @property
    def samples(self) -> bool:
        """Whether the model ever plays."""
        return self.command != "sft" or bool(self.eval_tasks)

    @property
    def has_critic(self) -> bool:
        return self.command == "train" and needs_critic(self.recipe)

    def agent_loop(self, model: Model, on_episode: Callable[[], None]) -> Loop:
        loops = {
            name: member.loop(model(member.recipe.rollout), on_episode)
            for name, member in self.members.items()
        }
        return MixLoop(loops, self.recipe.rollout)

    def assign_advantages(self, groups: list[Group], values_known: bool = True) -> None:
        """Each estimator sees its own member's groups. A critic's values come with the update."""
        for name, member in self.members.items():
            if values_known or not member.estimator.needs_values:
                assign_advantages([g for g in groups if g[0].member == name], member.estimator)

    def worth_training(self, groups: list[Group]) -> list[Group]:
        self.assign_advantages(groups, values_known=False)
        drops = {name: m.recipe.advantage.drop_flat_groups for name, m in self.members.items()}
        return [group for group in groups if has_signal(group) or not drops[group[0].member]]

    def resumed(self, step: int, tasks_taken: int) -> "Plan":
        self.tasks.taken, limit = tasks_taken, self.tasks.limit
        if step > self.steps if limit is None else tasks_taken > limit:
            raise InputError(f"{self.directory} is at step {step}, past the end of this recipe.")
        if limit is None:
            return self
        # An earlier, shorter run may have ended on a part of a step.
        remaining = math.ceil((limit - tasks_taken) / self.tasks_per_step)
        return replace(self, steps=max(self.steps, step + remaining))

    def close(self) -> None:
        for member in self.members.values():
            member.close()


async def make_plan(command: Command, recipe: Recipe, name: str) -> Plan:
    if blanked := list(blanked_keys(recipe.model_dump())):
        again = " ".join(f"{key}=..." for key in blanked)
        raise InputError(f"A run does not store its secrets. Give them again: {again}")
    chats_file = recipe.sft.chats if command == "sft" else None
    chats = None if chats_file is None else read_chats(chats_file)
    members, streams = dict[str | None, Member](), dict[str | None, TaskStream]()
    task_files, eval_tasks = list[TaskTable](), list[Task]()
    has_env = recipe.env is not None or recipe.mix
    for member, alone in (recipe.members() if has_env or chats is None else {}).items():
        with errors_naming(member):
            members[member] = await make_member(alone, command == "sft" and chats is None)
            if command == "train":
                _refuse_unusable_credit(members[member])
            needs_training_rows = command != "eval" or alone.tasks.eval is None
            rows = read_tasks(alone.tasks, "train") if needs_training_rows else None
            held_out = read_tasks(alone.tasks, "eval")
        task_files += filter(None, (rows, held_out))
        streams[member] = TaskStream(rows, recipe.run.seed, recipe.run.epochs)
        count = recipe.eval.tasks
        if count is None:
            count = len(held_out) if held_out else _DEFAULT_EVAL_TASKS
        for task in evaluation_tasks(held_out or rows, recipe.run.seed, count):
            eval_tasks.append(replace(task, number=len(eval_tasks), member=member))
    make_agent = agent_factory(recipe.agent)
    construct("agent", make_agent)

    if chats_file is not None and chats is not None:
        lines = TaskTable()
        for line in chats:
            lines.append({"line": line}, Path(chats_file).name)
        tasks = TaskStream(lines, recipe.run.seed, recipe.run.epochs)
    elif recipe.mix:
        weights = {member: config.weight for member, config in recipe.mix.items()}
        tasks = MixedStream({member: streams[member] for member in weights}, weights)
    else:
        tasks = streams[None]
    _refuse_contradictions(command, recipe, tasks, eval_tasks)
    per_step = recipe.sft.batch_size if command == "sft" else recipe.rollout.tasks_per_step
    steps = math.ceil(tasks.limit / per_step) if tasks.limit else recipe.run.steps
    name += "-sft" if command == "sft" else ""
    name += f"-seed{recipe.run.seed}" if recipe.run.seed else ""
    return Plan(
        command=command,
        recipe=recipe,
        directory=Path(recipe.run.dir or f"runs/{name}").expanduser(),
        members=members,
        make_agent=make_agent,
        chats=chats,
        task_files=task_files,
        tasks=tasks,
        eval_tasks=eval_tasks,
        tasks_per_step=per_step,
        steps=steps or _DEFAULT_STEPS,
    )


def _refuse_contradictions(
    command: Command, recipe: Recipe, tasks: TaskStream, eval_tasks: list[Task]
) -> None:
    if command != "eval":
        check_trackers(recipe.run)
    place(recipe, recipe.cluster.device or "cpu", trains=command != "eval")
    if command == "train":
        refuse_idle_keys(recipe)
    if command == "eval" and not eval_tasks:
        raise InputError("eval.tasks: 0 leaves nothing to evaluate.")
    if command != "eval" and recipe.run.epochs and tasks.limit is None:
        raise InputError(
            "run.epochs needs a file in tasks.train: seeds never run out. Set run.steps."
        )
    if command != "eval" and recipe.eval.url is not None:
        raise InputError("eval.url is for `agentrl eval`. Training evaluates the model it trains.")


def needs_critic(recipe: Recipe) -> bool:
    return any(recipe_estimator(member).needs_values for member in recipe.members().values())


def _refuse_unusable_credit(member: Member) -> None:
    recipe = member.recipe
    if recipe.advantage.drop_flat_groups and member.estimator.needs_values:
        raise InputError("advantage.drop_flat_groups: with a critic, no group is flat.")
    if recipe.rollout.group_size == 1 and member.estimator.needs_groups:
        raise InputError(
            f"rollout.group_size: {recipe.advantage.estimator} compares a task's episodes, "
            "so a group of 1 has no advantage. Use 2 or more."
        )


def refuse_idle_keys(recipe: Recipe) -> None:
    if recipe.rollout.max_staleness and recipe.engine.kind == "embedded":
        raise InputError(
            "rollout.max_staleness needs engine.kind=vllm: the embedded engine samples from the "
            "trainer's own weights, so it cannot go on during an update."
        )
    if recipe.trainer.critic_lr is not None and not needs_critic(recipe):
        raise InputError(f"trainer.critic_lr: {recipe.advantage.estimator} has no critic.")
