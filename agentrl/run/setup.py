"""All that can be checked and read before a model loads, so that mistakes show at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agentrl.advantages.credit import assign_advantages, recipe_estimator
from agentrl.advantages.shaping import charge_cuts
from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.env.held_out import held_apart
from agentrl.env.task_files import TaskTable, read_tasks
from agentrl.env.tasks import (
    MixedStream,
    Task,
    TaskStream,
    evaluation_tasks,
    first_evaluation_tasks,
)
from agentrl.episode import Episode, Group, Message
from agentrl.errors import InputError
from agentrl.metrics.trackers import check_trackers
from agentrl.redaction import blanked_keys
from agentrl.rollout.agent import AgentFactory, agent_factory
from agentrl.rollout.conversations import Model
from agentrl.rollout.loop import Loop, MixLoop
from agentrl.rollout.written_chats import read_chats
from agentrl.run.mixed_env import MixedEnv, errors_naming, make_mixed_env
from agentrl.run.plugin_checks import construct
from agentrl.run.setup_checks import objections_to
from agentrl.store.folder import RunFolder

Command = Literal["train", "sft", "eval"]

_DEFAULT_STEPS = 100
_DEFAULT_EVAL_TASKS = 64


@dataclass(frozen=True)
class RunSetup:
    command: Command
    recipe: Recipe
    directory: Path
    members: dict[str | None, MixedEnv]
    """By `Task.member` and `Episode.member`. Empty for SFT on chats alone."""
    make_agent: AgentFactory
    """The recipe's own, which decides how a file's chats are shown."""
    chats: dict[int, list[Message]] | None
    task_files: list[TaskTable]
    tasks: TaskStream
    eval_tasks: list[Task]
    tasks_per_step: int
    steps: int
    is_new: bool
    """Otherwise it goes on from a stored run, and nothing that the run had is refused."""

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
        """Those that are kept get their advantages among themselves, and the others zeros."""
        kept = []
        for group in groups:
            member = self.members[group[0].member]
            played = [episode for episode in group if not episode.failed]
            member.estimator.shape(played)
            if member.recipe.advantage.drop_flat_groups and member.estimator.finds_flat(group):
                for turn in (turn for episode in played for turn in episode.turns):
                    turn.advantage = 0.0
            else:
                kept.append(group)
        self.assign_advantages(kept, values_known=False)
        return kept

    def charge_cuts(self, peers: list[Episode]) -> None:
        """`peers` are of one member."""
        charge_cuts(peers, self.members[peers[0].member].recipe.rollout.max_turns)

    def resumed(self, step: int, tasks_taken: int) -> "RunSetup":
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


async def make_setup(
    command: Command, recipe: Recipe, name: str, is_stored: bool = False
) -> RunSetup:
    if blanked := list(blanked_keys(recipe.model_dump())):
        again = " ".join(f"{key}=..." for key in blanked)
        raise InputError(f"A run does not store its secrets. Give them again: {again}")
    name += "-sft" if command == "sft" else ""
    name += f"-seed{recipe.run.seed}" if recipe.run.seed else ""
    directory = Path(recipe.run.dir or f"runs/{name}").expanduser()
    order = None if command == "eval" else RunFolder(directory).task_order()
    is_new = order is None and not is_stored
    chats_file = recipe.sft.chats if command == "sft" else None
    chats = None if chats_file is None else read_chats(chats_file)
    members, streams = dict[str | None, MixedEnv](), dict[str | None, TaskStream]()
    task_files, eval_tasks = list[TaskTable](), list[Task]()
    has_env = recipe.env is not None or recipe.mix
    for member, alone in (recipe.members() if has_env or chats is None else {}).items():
        with errors_naming(member):
            members[member] = await make_mixed_env(alone, command == "sft" and chats is None)
            if command == "train":
                _refuse_unusable_credit(members[member])
            rows, held_out, evaluated = _tasks_of(alone, command, order == 1 or is_stored, is_new)
        task_files += filter(None, (rows, held_out))
        streams[member] = TaskStream(rows, recipe.run.seed, recipe.run.epochs)
        for task in evaluated:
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
    if is_new and (objection := next(objections_to(command, recipe), None)):
        raise InputError(objection)
    per_step = recipe.sft.batch_size if command == "sft" else recipe.rollout.tasks_per_step
    steps = math.ceil(tasks.limit / per_step) if tasks.limit else recipe.run.steps
    return RunSetup(
        command=command,
        recipe=recipe,
        directory=directory,
        members=members,
        make_agent=make_agent,
        chats=chats,
        task_files=task_files,
        tasks=tasks,
        eval_tasks=eval_tasks,
        tasks_per_step=per_step,
        steps=steps or _DEFAULT_STEPS,
        is_new=is_new,
    )


def _tasks_of(
    recipe: Recipe, command: Command, first_order: bool, is_new: bool
) -> tuple[TaskTable | None, TaskTable | None, list[Task]]:
    """The training rows, the evaluation rows, and the evaluation tasks."""
    needs_training_rows = command != "eval" or recipe.tasks.eval is None
    rows = read_tasks(recipe.tasks, "train", first_order) if needs_training_rows else None
    held_out, count = read_tasks(recipe.tasks, "eval", first_order), recipe.eval.tasks
    for table in filter(None, (rows, held_out)):
        if is_new and table.objections:
            raise InputError(table.objections[0])
    if count is None:
        count = len(held_out) if held_out else _DEFAULT_EVAL_TASKS
    if first_order:
        return rows, held_out, first_evaluation_tasks(held_out or rows, recipe.run.seed, count)
    rows, held_out = held_apart(rows, held_out, evaluates=count > 0)
    if rows is not None and not rows:
        raise InputError("Every row of tasks.train is in tasks.eval, so none is left to train on.")
    if command == "eval" and held_out is not None and not held_out:
        raise InputError("tasks.train has no rows that training leaves alone. Set tasks.eval.")
    return rows, held_out, evaluation_tasks(held_out, count)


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


def _refuse_unusable_credit(member: MixedEnv) -> None:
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
