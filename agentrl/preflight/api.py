"""The commands that look at a recipe or the machine, and leave no run behind."""

import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from agentrl.config.cluster import ClusterConfig
from agentrl.config.loading import RecipeSource, load_recipe
from agentrl.config.schema import Recipe
from agentrl.env.tasks.files import TaskTable, read_tasks, was_written_as_tasks, write_tasks
from agentrl.errors import AbsentError, InputError, RunError
from agentrl.metrics.terminal import Display
from agentrl.preflight.child_checks import Verdict
from agentrl.preflight.installation import engines_python, this_python
from agentrl.preflight.versions import check_engine, check_trainer
from agentrl.redaction import redacted
from agentrl.run.checkpoint_models import with_base_of_checkpoint
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.setup.checks import to_training
from agentrl.run.setup.mixed_env import make_mixed_env
from agentrl.run.setup.run_setup import make_setup
from agentrl.store import atomic


def dry_run(source: RecipeSource, overrides: Mapping[str, Any]) -> None:
    recipe, absent = with_base_of_checkpoint(load_recipe(source, overrides)), []
    steps, members = recipe.run.steps, []
    try:
        with closing(run_interruptibly(make_setup("train", recipe, "run"))) as setup:
            steps, members = setup.steps, list(setup.members.values())
    except AbsentError as error:
        absent.append(str(error))
        if objection := next(to_training(recipe), None):
            raise InputError(objection) from None
    from agentrl.model.devices.ascend_setup import require_compiler
    from agentrl.model.devices.backend import find_device
    from agentrl.preflight.dry_run import describe_run

    try:
        require_compiler(recipe.cluster.device or find_device(None), recipe.trainer.compile)
    except AbsentError as error:
        absent.append(str(error))
    for line in describe_run(recipe, steps, members, absent):
        print(redacted(line))


def doctor(source: RecipeSource | None, overrides: Mapping[str, Any]) -> None:
    recipe = None if source is None else load_recipe(source, overrides)
    display, failures = Display(), []

    def show(check: Verdict) -> None:
        display.say(
            f"{'ok  ' if check.passed else 'FAIL'}  {check.text}", "" if check.passed else "red"
        )
        failures.extend([] if check.passed else [check])

    async def check_all() -> None:
        from agentrl.preflight.doctor import check_machine  # it imports torch

        async for check in check_machine(recipe, display):
            show(check)

    ours, cluster = this_python(), recipe.cluster if recipe else ClusterConfig()
    on_ascend = "torch-npu" in ours.versions and cluster.device in (None, "npu")
    show(check_trainer(ours, needs_npus=on_ascend and cluster.address is None))
    if recipe is not None and recipe.engine.python is not None:
        show(check_engine(engines_python(recipe.engine), on_ascend))
    may_abort = ours.error is not None or (ours.cuda and "torch-npu" in ours.versions)
    if not may_abort:
        run_interruptibly(check_all())
    if failures:
        raise RunError(f"{len(failures)} of the checks failed.")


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
