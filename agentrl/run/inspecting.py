"""The commands that look at a recipe or the machine, and leave no run behind."""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from agentrl.config.loading import RecipeSource, load_recipe
from agentrl.env.task_files import read_tasks, write_tasks
from agentrl.errors import AbsentError, InputError, RunError
from agentrl.redaction import redacted
from agentrl.run import atomic
from agentrl.run.display import Display
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.plan import make_plan
from agentrl.run.versions import Check, check_versions


def dry_run(source: RecipeSource, overrides: Mapping[str, Any]) -> None:
    recipe, absent = load_recipe(source, overrides), []
    steps = recipe.run.steps
    try:
        with closing(run_interruptibly(make_plan("train", recipe, "run"))) as plan:
            steps = plan.steps
    except AbsentError as error:
        absent.append(str(error))
    from agentrl.run.dry_run import describe_run

    print(redacted("\n".join(describe_run(recipe, steps, absent))))


def doctor(source: RecipeSource | None, overrides: Mapping[str, Any]) -> None:
    recipe = None if source is None else load_recipe(source, overrides)
    display, failures = Display(), []

    def show(check: Check) -> None:
        display.say(
            f"{'ok  ' if check.passed else 'FAIL'}  {check.text}", "" if check.passed else "red"
        )
        failures.extend([] if check.passed else [check])

    async def check_all() -> None:
        for check in check_versions(recipe.engine if recipe else None):
            show(check)
        from agentrl.run.doctor import check_machine  # after those, since they may say why it fails

        async for check in check_machine(recipe, display):
            show(check)

    run_interruptibly(check_all())
    if failures:
        raise RunError(f"{len(failures)} of the checks failed.")


def show_tasks(source: RecipeSource, overrides: Mapping[str, Any], parquet: Path | None) -> None:
    recipe = load_recipe(source, overrides)
    table = read_tasks(recipe.tasks, "train")
    if table is None and recipe.mix:
        raise InputError("A mix has tasks for each member. Name one's files: tasks.train=FILE")
    if table is None:
        raise InputError("tasks.train is not set, so this recipe's tasks are seeds.")
    if parquet is None:
        for row in table:
            print(json.dumps(row, ensure_ascii=False))
    elif parquet.is_dir():
        raise InputError(f"--parquet: {parquet} is a folder. Name a file.")
    else:
        with atomic.replacing(parquet) as partial:
            write_tasks(table, partial)
