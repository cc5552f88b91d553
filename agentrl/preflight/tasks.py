"""`agentrl tasks`: a recipe's training rows, as a run would read them."""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from agentrl.config.loading import RecipeSource, load_recipe
from agentrl.config.schema import Recipe
from agentrl.env.tasks.files import TaskTable, read_tasks, was_written_as_tasks, write_tasks
from agentrl.errors import InputError
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.setup.mixed_env import make_mixed_env
from agentrl.store import atomic


def show_tasks(source: RecipeSource, overrides: Mapping[str, Any], parquet: Path | None) -> None:
    recipe = load_recipe(source, overrides)
    table = read_tasks(recipe.tasks, "train")
    if table is None and recipe.env is not None:  # it may bring its own
        with closing(run_interruptibly(make_mixed_env(recipe, needs_teacher=False))) as env:
            table = env.rows("train")
    if table is None and recipe.mix:
        raise InputError("A mix has tasks for each member. Name one's files: tasks.train=FILE")
    if table is None:
        raise InputError("tasks.train is not set, so this recipe's tasks are seeds.")
    if table.objections:
        raise InputError(table.objections[0])
    if parquet is None:
        for row in table:
            print(json.dumps(row, ensure_ascii=False))
    elif parquet.is_dir():
        raise InputError(f"--parquet: {parquet} is a folder. Name a file.")
    elif parquet.exists() and _is_an_input(parquet, recipe, table):
        raise InputError(f"--parquet: {parquet} is one of the recipe's task files. Name another.")
    elif parquet.exists() and not was_written_as_tasks(parquet):
        raise InputError(f"--parquet: {parquet} exists already. Delete it, or name another file.")
    else:
        with atomic.replacing(parquet) as partial:
            write_tasks(table, partial)


def _is_an_input(path: Path, recipe: Recipe, table: TaskTable) -> bool:
    evaluated = recipe.tasks.eval or []
    names = [*table.files, *([evaluated] if isinstance(evaluated, str) else evaluated)]
    return path.resolve() in {Path(name).expanduser().resolve() for name in names}
