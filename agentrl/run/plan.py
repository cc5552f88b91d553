"""All that can be checked and read before a model loads, so that mistakes show at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agentrl.advantages.credit import Estimator, recipe_estimator
from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from agentrl.env.hosts import Host
from agentrl.env.registry import AgentFunction
from agentrl.env.task_files import TaskTable, read_tasks
from agentrl.env.tasks import Task, TaskStream, evaluation_tasks
from agentrl.episode import Message
from agentrl.errors import InputError
from agentrl.rollout.agent import AgentFactory, agent_factory
from agentrl.rollout.conversations import OpenConversation
from agentrl.rollout.judge import Judge
from agentrl.rollout.loop import AgentLoop, Loop
from agentrl.rollout.written_chats import read_chats
from agentrl.run.plugin_checks import agent_function, checked_host, construct
from agentrl.run.trackers import check_trackers

Command = Literal["train", "sft", "eval"]

_DEFAULT_STEPS = 100
_DEFAULT_EVAL_TASKS = 64


@dataclass(frozen=True)
class Plan:
    command: Command
    recipe: Recipe
    directory: Path
    host: Host | None
    function: AgentFunction | None
    """In place of a host, for an agent that plays through the gateway."""
    make_agent: AgentFactory
    judge: Judge | None
    estimator: Estimator
    chats: dict[int, list[Message]] | None
    task_rows: TaskTable | None
    tasks: TaskStream
    eval_tasks: list[Task]
    tasks_per_step: int
    steps: int

    @property
    def samples(self) -> bool:
        """Whether the model ever plays."""
        return self.command != "sft" or bool(self.eval_tasks)

    def agent_loop(self, player: OpenConversation, on_episode: Callable[[], None]) -> Loop:
        env, limits = self.recipe.env, self.recipe.rollout
        assert env is not None
        rest = (self.make_agent, player, limits, self.judge, on_episode)
        if self.function is not None:
            from agentrl.rollout.gateway.loop import GatewayLoop  # aiohttp is slow to import

            return GatewayLoop(env, self.function, *rest)
        assert self.host is not None
        return AgentLoop(env, self.host, *rest)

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
        """End the environment's processes, if it has any."""
        if self.host is not None:
            self.host.close()


async def make_plan(command: Command, recipe: Recipe, name: str) -> Plan:
    chats_file = recipe.sft.chats if command == "sft" else None
    chats = None if chats_file is None else read_chats(chats_file)
    needs_teacher = command == "sft" and chats is None
    function = agent_function(recipe, needs_teacher)
    host = None if function else await checked_host(recipe, needs_teacher)
    if recipe.env is None and chats is None:
        raise InputError("env.id: required, but not set.")
    make_agent = agent_factory(recipe.agent)
    construct("agent", make_agent)

    needs_training_rows = command != "eval" or recipe.tasks.eval is None
    rows = task_rows = read_tasks(recipe.tasks, "train") if needs_training_rows else None
    if chats_file is not None and chats is not None:
        rows = TaskTable()
        for line in chats:
            rows.append({"line": line}, Path(chats_file).name)
    tasks = TaskStream(rows, recipe.run.seed, recipe.run.epochs)
    eval_tasks = [] if recipe.env is None else _eval_tasks(recipe, task_rows)
    _refuse_contradictions(command, recipe, tasks, eval_tasks)
    per_step = recipe.sft.batch_size if command == "sft" else recipe.rollout.tasks_per_step
    steps = math.ceil(tasks.limit / per_step) if tasks.limit else recipe.run.steps
    name += "-sft" if command == "sft" else ""
    name += f"-seed{recipe.run.seed}" if recipe.run.seed else ""
    return Plan(
        command=command,
        recipe=recipe,
        directory=Path(recipe.run.dir or f"runs/{name}").expanduser(),
        host=host,
        function=function,
        make_agent=make_agent,
        judge=None if recipe.judge is None else Judge(recipe.judge),
        estimator=recipe_estimator(recipe),
        chats=chats,
        task_rows=task_rows,
        tasks=tasks,
        eval_tasks=eval_tasks,
        tasks_per_step=per_step,
        steps=steps or _DEFAULT_STEPS,
    )


def _eval_tasks(recipe: Recipe, training_rows: TaskTable | None) -> list[Task]:
    rows, count = read_tasks(recipe.tasks, "eval"), recipe.eval.tasks
    if count is None:
        count = len(rows) if rows else _DEFAULT_EVAL_TASKS
    return evaluation_tasks(rows or training_rows, recipe.run.seed, count)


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
    alone = command == "train" and recipe.rollout.group_size == 1
    if alone and recipe_estimator(recipe).needs_groups:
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
    has_critic = recipe_estimator(recipe).needs_values
    if recipe.trainer.critic_lr is not None and not has_critic:
        raise InputError(f"trainer.critic_lr: {recipe.advantage.estimator} has no critic.")
    if recipe.advantage.drop_flat_groups and has_critic:
        raise InputError("advantage.drop_flat_groups: with a critic, no group is flat.")
