"""Which of an environment's tasks a run trains on, and which it holds out to evaluate."""

from dataclasses import dataclass

from agentrl.config.schema import Recipe
from agentrl.digests import digest_of
from agentrl.env.tasks.curriculum import Curriculum
from agentrl.env.tasks.files import TaskTable
from agentrl.env.tasks.held_out import Splits, held_apart, held_keys
from agentrl.env.tasks.source import Task, TaskStream, evaluation_tasks, first_evaluation_tasks
from agentrl.errors import InputError
from agentrl.run.setup.mixed_env import MixedEnv

_DEFAULT_EVAL_TASKS = 64


@dataclass(frozen=True)
class MemberTasks:
    recipe: Recipe
    training_rows: TaskTable | None
    """None if the tasks are seeds."""
    eval_rows: TaskTable | None
    eval_tasks: list[Task]

    @property
    def held_out(self) -> set[int]:
        return held_keys(Splits(self.training_rows, self.eval_rows))

    def digests(self, section: str) -> dict[str, str]:
        """By the recipe key that names the rows."""
        tables = self.training_rows, self.eval_rows
        trained, evaluated = ("" if table is None else table.digest for table in tables)
        if self.recipe.tasks.eval is None:
            trained, evaluated = trained and digest_of([trained, evaluated]), ""
        found = {f"{section}.train": trained, f"{section}.eval": evaluated}
        return {key: digest for key, digest in found.items() if digest}

    def stream(self, command: str) -> TaskStream:
        rows, run, curriculum = self.training_rows, self.recipe.run, self.recipe.tasks.curriculum
        if curriculum is None or command != "train":
            return TaskStream(rows, run.seed, run.epochs)
        if rows is None:
            raise InputError(
                "tasks.curriculum needs a file in tasks.train: a seed never comes again."
            )
        if self.recipe.rollout.group_size == 1:
            raise InputError(
                "tasks.curriculum: a group of 1 is always flat. Raise rollout.group_size."
            )
        return Curriculum(rows, run.seed, run.epochs, curriculum)


def member_tasks(
    member: MixedEnv, command: str, first_order: bool, is_new: bool, before: list[int] | None
) -> MemberTasks:
    """`first_order` is for a `Lineage.task_order` of 1. `before` is what a stored run held out."""
    recipe = member.recipe
    if command == "train" and member.own_tasks.keys() == {"eval"}:
        raise InputError(f"env: {member.env.id} has tasks only for evaluation.")
    needs_training_rows = command != "eval" or recipe.tasks.eval is None
    rows = member.rows("train", first_order) if needs_training_rows else None
    held_out, count = member.rows("eval", first_order), recipe.eval.tasks
    for table in filter(None, (rows, held_out)):
        if is_new and table.objections:
            raise InputError(table.objections[0])
    if count is None:
        count = len(held_out) if held_out else _DEFAULT_EVAL_TASKS
    if first_order:
        evaluated = first_evaluation_tasks(held_out or rows, recipe.run.seed, count)
        return MemberTasks(recipe, rows, held_out, evaluated)
    rows, held_out = held_apart(rows, held_out, count > 0, before)
    if rows is not None and not rows:
        raise InputError("Every row of tasks.train is in tasks.eval, so none is left to train on.")
    if command == "eval" and held_out is not None and not held_out:
        raise InputError("tasks.train has no rows that training leaves alone. Set tasks.eval.")
    return MemberTasks(recipe, rows, held_out, evaluation_tasks(held_out, count))
