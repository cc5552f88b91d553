"""Which of a run's checkpoints did best in its evaluation."""

from collections.abc import Collection

from agentrl.errors import InputError
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import SavedRun


def best_step(folder: RunFolder, metric: str, unsaved: Collection[int] = ()) -> int | None:
    """The earliest of equals, among the checkpoints and the `unsaved` steps."""
    evaluations = SavedRun(folder).evaluations()
    scores = {
        step: score
        for step in sorted({*folder.checkpoints.steps(), *unsaved})
        if (score := evaluations.get(step, {}).get(f"eval/{metric}")) is not None
    }
    return max(scores, key=scores.__getitem__, default=None)


def kept_best(folder: RunFolder) -> int:
    """The step that a user means by `best`."""
    if (metric := folder.stored_recipe().run.keep_best) is None:
        raise InputError(f"{folder} was run without run.keep_best. Name a step's number.")
    if (step := best_step(folder, metric)) is None:
        raise InputError(f"None of the checkpoints in {folder} has been evaluated.")
    return step
