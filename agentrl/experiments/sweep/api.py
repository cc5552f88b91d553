"""`agentrl sweep`: check every run, train them, and compare all that the folder holds."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from agentrl.config.loading import load_recipe
from agentrl.config.schema import Recipe
from agentrl.errors import InputError, RunError, suggest
from agentrl.experiments.sweep.arms import ARMS_FILE, arms_in, name_of, record_arms, runs_by_seed
from agentrl.experiments.sweep.grid import SEED, Trial, in_arm, plan
from agentrl.experiments.sweep.jobs import train_all
from agentrl.experiments.sweep.measures import ReportOptions, measure
from agentrl.experiments.sweep.results import FILES, write_results
from agentrl.metrics.terminal import Display
from agentrl.model.hf.hub import local_folder
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.resuming import find_start
from agentrl.run.setup.run_setup import make_setup
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import runs_under

_OLDER_FILES = ("sweep.md", "sweep.json", "sweep.png")


def sweep(
    source: str,
    arguments: Sequence[str],
    estimators: str | None = None,
    arms: Sequence[str] = (),
    options: ReportOptions | None = None,
    jobs: int = 1,
) -> Path:
    """Train or resume each run, and compare the arms. Returns the sweep's folder."""
    display, options = Display(), options or ReportOptions()
    root, trials = plan(source, arguments, estimators, arms)
    display.say(f"Checking {len(trials)} runs")
    _refuse_foreign_files(root)
    _check_names(root, trials, options.baseline)
    run_interruptibly(_check(source, root, trials))
    root.mkdir(parents=True, exist_ok=True)
    with (lock := FileLock(root / ".sweep.lock")):  # another sweep may be under way in the folder
        record_arms(root, (trial.settings for trial in trials))
    failures = train_all(source, trials, jobs, display)
    with lock:
        if (results := measure(arms_in(root), options)) is not None:
            display.say("\n" + write_results(results, root))
            display.say(f"The tables and the curves are in {root}. See: agentrl view {root}")
    if failures:
        heading = (
            f"{len(failures)} of {len(trials)} runs failed. The same command tries them again."
        )
        raise RunError("\n".join([heading, *(f"  {run}: {why}" for run, why in failures.items())]))
    return root


def _refuse_foreign_files(root: Path) -> None:
    if RunFolder(root).recipe.exists():
        raise InputError(f"{root} holds a single run. Give the sweep another run.dir.")
    own = FILES if (root / ARMS_FILE).exists() else _OLDER_FILES if runs_under(root) else ()
    for name in (name for name in FILES if name not in own and (root / name).exists()):
        raise InputError(
            f"{root} holds a {name} that no sweep there is known to have written, and one would "
            "overwrite it. Move it, or choose another run.dir."
        )


def _check_names(root: Path, trials: Sequence[Trial], baseline: str | None) -> None:
    known = {arm.folder: arm.name for arm in arms_in(root)}
    known |= {trial.folder.parent: name_of(trial.settings) for trial in trials}
    names = list(known.values())
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"{root} would have two arms called {name}. Choose another name.")
    if baseline is not None and baseline not in names:
        raise InputError(f"--baseline: no arm is called '{baseline}'. {suggest(baseline, names)}")


async def _check(source: str, root: Path, trials: Sequence[Trial]) -> None:
    """So that a mistake in the last run shows now, and not after the others have trained."""
    from agentrl.trainer.losses import PolicyLoss  # torch is slow to import

    kept: dict[Path, dict[str, Any]] = {}  # by the arm's folder
    for trial in (*trials, *_earlier_seeds(trials)):
        try:
            recipe = load_recipe(source, trial.overrides)
            PolicyLoss(recipe.loss)
            with closing(await make_setup("train", recipe, trial.folder.name)) as setup:
                local_folder(setup.recipe.model.path)
                # Runs that were tuned on their way could not be compared with new ones.
                start = find_start(setup, RunFolder(setup.directory), may_tune=False)
            if start.lineage.task_order != 1:
                _refuse_other_evaluation_rows(root, recipe)
        except InputError as error:
            raise in_arm(trial.settings, error) from error
        if start.is_own:
            kept[trial.folder.parent] = start.kept
    for trial in trials:  # new runs get the schedule and the loss that the earlier ones keep
        own = kept.get(trial.folder.parent, next(iter(kept.values()), {}))
        if not RunFolder(trial.folder).checkpoints.steps():
            trial.overrides.update({key: own[key] for key in own if key not in trial.overrides})


def _refuse_other_evaluation_rows(root: Path, recipe: Recipe) -> None:
    """Runs with a `task_order` of 1 keep evaluating on a file's first rows, trained on or not."""
    picks_rows = any(
        (own.tasks.train or own.tasks.eval) and not (own.tasks.eval and own.eval.tasks is None)
        for own in recipe.members().values()
    )
    if not picks_rows or recipe.eval.tasks == 0:
        return
    for folder in (run.folder for arm in arms_in(root) for run in arm.runs.values()):
        if folder.lineage().task_order == 1 and folder.checkpoints.steps():
            raise InputError(
                f"{folder} is from an earlier version, and a new run would be evaluated on other "
                "rows of the task files. Give the sweep a new run.dir."
            )


def _earlier_seeds(trials: Sequence[Trial]) -> list[Trial]:
    """Those that this command leaves out. They count in its arms, so must be of its recipes."""
    own, earlier = {trial.folder for trial in trials}, []
    for arm, trial in {trial.folder.parent: trial for trial in trials}.items():
        for seed, run in runs_by_seed(arm).items():
            if (folder := run.folder.path) not in own:
                overrides = trial.overrides | {SEED: seed, "run.dir": str(folder)}
                earlier.append(replace(trial, overrides=overrides, folder=folder))
    return earlier
