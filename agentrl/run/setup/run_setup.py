"""All that can be checked and read before a model loads, so that mistakes show at once."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agentrl.advantages.shaping import charge_cuts
from agentrl.config.playing import EnvConfig
from agentrl.config.schema import Recipe
from agentrl.env.tasks.files import TaskTable
from agentrl.env.tasks.held_out import HeldOut
from agentrl.env.tasks.source import (
    MixedStream,
    Task,
    TaskSource,
    TaskStream,
)
from agentrl.episode import Episode, by_role
from agentrl.errors import InputError
from agentrl.plugins import forget_edited_plugins
from agentrl.redaction import blanked_keys
from agentrl.rollout.agent import AgentFactory, agent_factory, refuse_async, watched
from agentrl.rollout.conversations import Model
from agentrl.rollout.groups import Play, PlayGroup
from agentrl.rollout.loop import Loop
from agentrl.rollout.prompts import PROMPT_FILES
from agentrl.rollout.sft.chat_files import Chats, read_chats
from agentrl.run.checkpoint_models import with_checkpoint_exported
from agentrl.run.setup.checks import objections_to, refuse_contradictions, refuse_unusable_credit
from agentrl.run.setup.fixed_players import LocalModel
from agentrl.run.setup.member_tasks import member_tasks
from agentrl.run.setup.mixed_env import MixedEnv, errors_naming, make_mixed_env
from agentrl.run.setup.plugin_checks import construct
from agentrl.store.checkpoints import Progress
from agentrl.store.folder import RunFolder, named_checkpoint
from agentrl.store.lineage import Lineage

Command = Literal["train", "sft", "eval"]

DEFAULT_STEPS = 100


@dataclass(frozen=True)
class RunSetup:
    command: Command
    recipe: Recipe
    directory: Path
    members: dict[str | None, MixedEnv]
    """By `Task.member` and `Episode.member`. Empty for SFT on chats alone."""
    make_agent: AgentFactory
    """The recipe's own, which decides how a file's chats are shown."""
    chats: Chats | None
    training_rows: dict[str | None, TaskTable | None]
    held_out: dict[str | None, HeldOut]
    row_digests: dict[str, str]
    """Of the rows that each of these recipe keys names."""
    tasks: TaskSource
    eval_tasks: list[Task]
    tasks_per_step: int
    steps: int
    began_ns: int
    """Before any plugin was loaded."""
    is_new: bool
    """Otherwise it goes on from a stored run, and nothing that the run had is refused."""

    @property
    def samples(self) -> bool:
        """Whether the model ever plays."""
        return self.command != "sft" or bool(self.eval_tasks)

    @property
    def has_critic(self) -> bool:
        needs_values = (member.estimator.needs_values for member in self.members.values())
        return self.command == "train" and any(needs_values)

    @property
    def has_kl_in_reward(self) -> bool:
        return self.command == "train" and self.recipe.loss.kl_in == "reward"

    @property
    def has_scorers(self) -> bool:
        return self.command == "train" and any(each.scorers for each in self.members.values())

    def is_over(self, progress: Progress) -> bool:
        is_spent = progress.sampled_tokens >= (self.recipe.run.sampled_tokens or math.inf)
        return progress.step >= self.steps or self.tasks.remaining == 0 or is_spent

    def loops(self, model: Model, on_episode: Callable[[], None]) -> dict[str | None, Loop]:
        return {n: of.loop(model(of.recipe.rollout), on_episode) for n, of in self.members.items()}

    def player(self, model: Model, on_episode: Callable[[], None]) -> Play:
        """It hands each task to the loop of its own environment."""
        loops = self.loops(model, on_episode)
        return lambda task, index, step: loops[task.member].play(task, index, step)

    def group_player(self, model: Model, on_episode: Callable[[], None], size: int) -> PlayGroup:
        """It plays each task `size` times, in each of the policy's roles if there are any."""
        loops = self.loops(model, on_episode)
        own = {name: self.members[name].group_player(loops[name], size) for name in loops}
        return lambda task, play: own[task.member](task, play)

    @property
    def local_models(self) -> list[LocalModel]:
        return [model for member in self.members.values() for model in member.local_models]

    def charge_cuts(self, peers: list[Episode]) -> None:
        """`peers` are of one member."""
        for own in by_role(peers):
            charge_cuts(own, self.members[own[0].member].recipe.rollout.max_turns)

    def resumed(self, start: Progress) -> "RunSetup":
        self.tasks.restore(start.tasks)
        # A loop that passes its own tasks does not use up the run's, and counts in steps.
        step, remaining = start.step, None if start.given_tasks else self.tasks.remaining
        if step > self.steps if remaining is None else remaining < 0:
            raise InputError(f"{self.directory} is at step {step}, past the end of this recipe.")
        if remaining is None:
            return self
        # An earlier, shorter run may have ended on a part of a step.
        steps = step + math.ceil(remaining / self.tasks_per_step)
        return replace(self, steps=max(self.steps, steps))

    def close(self) -> None:
        for member in self.members.values():
            member.close()


async def make_setup(
    command: Command, recipe: Recipe, name: str, is_stored: bool = False
) -> RunSetup:
    if blanked := list(blanked_keys(recipe.model_dump())):
        again = " ".join(f"{key}=..." for key in blanked)
        raise InputError(f"A run does not store its secrets. Give them again: {again}")
    recipe = with_checkpoint_exported(recipe)
    name += "-sft" if command == "sft" else ""
    name += f"-seed{recipe.run.seed}" if recipe.run.seed else ""
    began_ns = time.time_ns()
    forget_edited_plugins()
    PROMPT_FILES.clear()
    directory = Path(recipe.run.dir or f"runs/{name}").expanduser().absolute()
    own, origin = _lineages(command, recipe, RunFolder(directory))
    is_new = (own is None or command == "eval") and not is_stored
    first_order = is_stored or (command != "eval" and origin is not None and origin.task_order == 1)
    reads_chats = command == "sft" and recipe.sft.chats is not None
    chats = read_chats(recipe.sft, recipe.model, is_new) if reads_chats else None
    digests = {} if chats is None else {"sft.chats": chats.digest}
    members, streams = dict[str | None, MixedEnv](), dict[str | None, TaskStream]()
    training_rows, held_out = dict[str | None, TaskTable | None](), dict[str | None, HeldOut]()
    eval_tasks = list[Task]()
    has_env = recipe.env is not None or recipe.mix
    for member, alone in (recipe.members() if has_env or chats is None else {}).items():
        with errors_naming(member):
            members[member] = await make_mixed_env(alone, command == "sft" and chats is None)
            if command == "train":
                refuse_unusable_credit(members[member])
            before = origin.held_out.get(member or "") if origin else None
            before = before or None if command == "eval" else before
            split = member_tasks(members[member], command, first_order, is_new, before)
            streams[member] = split.stream(command)
        has_own = member is not None and recipe.mix[member].tasks is not None
        digests |= split.digests(f"mix.{member}.tasks" if has_own else "tasks")
        training_rows[member], held_out[member] = split.training_rows, split.held_out
        for task in split.eval_tasks:
            eval_tasks.append(replace(task, number=len(eval_tasks), member=member))
    agent = recipe.agent
    if chats is not None and chats.use_tools and agent.id == "chat":  # which takes no tools
        agent = agent.model_copy(update={"id": "tool_calling"})
    timeout = recipe.env.timeout if recipe.env else EnvConfig.model_fields["timeout"].default
    made = construct("agent", make_agent := agent_factory(agent), timeout)

    if chats is not None:
        refuse_async(made, "SFT on sft.chats")
        tasks = TaskStream(chats.as_tasks(), recipe.run.seed, recipe.run.epochs)
    elif recipe.mix:
        weights = {member: config.weight for member, config in recipe.mix.items()}
        tasks = MixedStream({member: streams[member] for member in weights}, weights)
    else:
        tasks = streams[None]
    refuse_contradictions(command, recipe, tasks, eval_tasks)
    if is_new and (objection := next(objections_to(command, recipe), None)):
        raise InputError(objection)
    per_step = recipe.sft.batch_size if command == "sft" else recipe.rollout.tasks_per_step
    steps = math.ceil(tasks.limit / per_step) if tasks.limit else recipe.run.steps
    return RunSetup(
        command=command,
        recipe=recipe,
        directory=directory,
        members=members,
        make_agent=watched(make_agent, timeout),
        chats=chats,
        training_rows=training_rows,
        held_out=held_out,
        row_digests=digests,
        tasks=tasks,
        eval_tasks=eval_tasks,
        tasks_per_step=per_step,
        steps=steps or DEFAULT_STEPS,
        began_ns=began_ns,
        is_new=is_new,
    )


def fork_source(recipe: Recipe) -> tuple[RunFolder, int | None]:
    """The parent's folder, and the step of its checkpoint if one is named."""
    path = Path(os.path.abspath(Path(str(recipe.run.fork_from)).expanduser()))  # noqa: PTH100
    if (folder := RunFolder(path)).marker.is_file():
        return folder, None
    if (named := named_checkpoint(path)) is None:
        raise InputError(
            f"run.fork_from: {recipe.run.fork_from} is neither a run folder nor its checkpoint."
        )
    folder, step = named
    folder.require_checkpoint(step, "run.fork_from")
    return named


def _lineages(
    command: Command, recipe: Recipe, folder: RunFolder
) -> tuple[Lineage | None, Lineage | None]:
    """That of the run that has begun in the folder, and that which decides its tasks."""
    if folder.marker.is_file() and folder.checkpoints.steps():
        return (own := folder.lineage()), own
    forks = recipe.run.fork_from is not None and command != "eval"
    return None, fork_source(recipe)[0].lineage() if forks else None
