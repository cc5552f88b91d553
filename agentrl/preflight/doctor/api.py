"""`agentrl doctor`: the installations first, since a wrong one may abort on importing torch."""

from collections.abc import Mapping
from typing import Any

from agentrl.config.cluster import ClusterConfig
from agentrl.config.loading import RecipeSource, load_recipe
from agentrl.errors import RunError
from agentrl.metrics.terminal import Display
from agentrl.preflight.doctor.child_checks import CheckResult
from agentrl.preflight.doctor.installation import engines_python, this_python
from agentrl.preflight.doctor.versions import check_engine, check_trainer
from agentrl.run.interrupts import run_interruptibly


def doctor(source: RecipeSource | None, overrides: Mapping[str, Any]) -> None:
    recipe = None if source is None else load_recipe(source, overrides)
    display, failures = Display(), []

    def show(check: CheckResult) -> None:
        display.say(
            f"{'ok  ' if check.passed else 'FAIL'}  {check.text}", "" if check.passed else "red"
        )
        failures.extend([] if check.passed else [check])

    async def check_all() -> None:
        from agentrl.preflight.doctor.machine import check_machine  # it imports torch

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
