"""Which of an environment's tasks a run trains on, and which it holds out to evaluate."""

from dataclasses import dataclass

from agentrl.config.schema import Recipe
from agentrl.digests import digest_of
from agentrl.env.tasks.curriculum import Curriculum
from agentrl.env.tasks.files import TaskTable
from agentrl.env.tasks.held_out import HeldOut, as_given, held_apart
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
    held_out: HeldOut
    eval_tasks: list[Task]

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
    eval_rows, count = member.rows("eval", first_order), recipe.eval.tasks
    for table in filter(None, (rows, eval_rows)):
        if is_new and table.objections:
            raise InputError(table.objections[0])
    if count is None:
        count = len(eval_rows) if eval_rows else _DEFAULT_EVAL_TASKS
    if first_order:
        evaluated = first_evaluation_tasks(eval_rows or rows, recipe.run.seed, count)
        return MemberTasks(recipe, *as_given(rows, eval_rows), evaluated)
    rows, eval_rows, held_out = held_apart(rows, eval_rows, count > 0, before)
    if rows is not None and not rows:
        raise InputError("Every row of tasks.train is in tasks.eval, so none is left to train on.")
    if command == "eval" and eval_rows is not None and not eval_rows:
        raise InputError("tasks.train has no rows that training leaves alone. Set tasks.eval.")
    return MemberTasks(recipe, rows, eval_rows, held_out, evaluation_tasks(eval_rows, count))
