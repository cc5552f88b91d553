"""`agentrl train --dry-run`. Torch loads once the recipe has passed its checks."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from agentrl.config.loading import RecipeSource, load_recipe
from agentrl.errors import AbsentError, InputError
from agentrl.redaction import redacted
from agentrl.run.checkpoint_models import with_base_of_checkpoint
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.setup.checks import objections_to_training
from agentrl.run.setup.run_setup import make_setup


def dry_run(source: RecipeSource, overrides: Mapping[str, Any]) -> None:
    recipe, absent = with_base_of_checkpoint(load_recipe(source, overrides)), []
    steps, members = recipe.run.steps, []
    try:
        with closing(run_interruptibly(make_setup("train", recipe, "run"))) as setup:
            steps, members = setup.steps, list(setup.members.values())
    except AbsentError as error:
        absent.append(str(error))
        if objection := next(objections_to_training(recipe), None):
            raise InputError(objection) from None
    from agentrl.model.devices.ascend_setup import require_compiler
    from agentrl.model.devices.backend import find_device
    from agentrl.preflight.plan import describe_run

    try:
        require_compiler(recipe.cluster.device or find_device(None), recipe.trainer.compile)
    except AbsentError as error:
        absent.append(str(error))
    for line in describe_run(recipe, steps, members, absent):
        print(redacted(line))
