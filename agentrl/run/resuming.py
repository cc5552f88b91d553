"""Where a run starts: anew, from its own last checkpoint, or from another run's."""

import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentrl.config.plain_data import CODE_KEYS, outside_mix
from agentrl.config.schema import Recipe
from agentrl.errors import InputError
from agentrl.objects import is_object_name
from agentrl.run.setup.inputs import Inputs, find_inputs
from agentrl.run.setup.run_setup import DEFAULT_STEPS, RunSetup, fork_source
from agentrl.store.checkpoints import Progress
from agentrl.store.exports import refuse_edited
from agentrl.store.folder import RunFolder
from agentrl.store.lineage import ForkParent, HistoryEntry, Lineage
from agentrl.store.recipe_changes import Change, changes_between, names_a_place

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    setup: RunSetup
    progress: Progress
    checkpoint: Path | None
    lineage: Lineage
    """As it is to be stored."""
    inputs: Inputs
    is_own: bool = False
    """Whether the checkpoint is this run's."""
    is_complete: bool = False
    has_known_model: bool = True
    """Whether the stored run had a hash of its base model."""
    kept: dict[str, Any] = field(default_factory=dict)
    """Keys that the recipe leaves unset, with the values that the stored run keeps."""


def find_start(setup: RunSetup, folder: RunFolder, may_tune: bool = True) -> Start:
    """It changes nothing."""
    stored = folder.lineage() if folder.marker.exists() else None
    inputs = find_inputs(setup, stored.outputs if stored else [])
    folder.refuse_inputs_inside(inputs.paths)
    if stored is None:
        folder.refuse_foreign_files()
    elif (progress := folder.checkpoints.latest()) is not None:
        return _resumed(setup, folder, stored, progress, inputs, may_tune)
    else:
        _refuse_to_start_over(setup, folder, stored)
    lineage = Lineage(command=setup.command, task_order=2, awaits_checkpoint=True)
    if setup.recipe.run.fork_from is not None:
        return _forked(setup, folder, lineage, inputs)
    lineage = _updated_lineage(lineage, setup, inputs, HistoryEntry(step=0))
    return Start(setup, Progress(), None, lineage, inputs)


def _refuse_to_start_over(setup: RunSetup, folder: RunFolder, stored: Lineage) -> None:
    """Only a run that stopped before its first checkpoint has nothing to lose."""
    logged, summary = len(folder.logged_steps()), folder.stored_summary()
    is_untrained = summary is not None and summary["steps"] == 0
    for path in (folder.summary, folder.model, folder.adapter):
        if path.exists() and not is_untrained:
            raise InputError(
                f"{folder} holds {path.name}, as of a finished run without its checkpoints, and "
                "starting over would replace it. Choose another run.dir."
            )
    if not logged:
        return  # a corrected recipe may start over
    _refuse_another_command(setup, folder, stored)
    recipe = folder.stored_recipe()
    # The first one may be under way until the second is due.
    if logged > recipe.run.save_every * (2 if stored.awaits_checkpoint else 1):
        raise InputError(
            f"{folder} holds {logged} steps without their checkpoints, so it cannot go on. "
            "Choose another run.dir."
        )
    changes = changes_between(recipe, setup.recipe)
    harmful = [c for c in changes if not (c.is_tuning or c.is_housekeeping(stored.inputs))]
    _refuse_unaccepted(setup.recipe, folder, harmful, [])
    _log.warning("%s stopped before its first checkpoint: starting over.", folder)


def _resumed(
    setup: RunSetup,
    folder: RunFolder,
    stored: Lineage,
    progress: Progress,
    inputs: Inputs,
    may_tune: bool,
) -> Start:
    _refuse_another_command(setup, folder, stored)
    progress = _with_its_tokens(progress, folder)
    before, summary = folder.stored_recipe(), folder.stored_summary()
    given, setup = setup.recipe, _with_stored_defaults(setup.resumed(progress), before, stored)
    kept = {c.key: c.new for c in changes_between(given, setup.recipe) if c.old is None}
    at_end = setup.is_over(progress)
    has_ended = summary is not None and summary["steps"] == progress.step
    is_exported = folder.model.exists() and before.run.export_dtype == given.run.export_dtype
    is_complete = at_end and has_ended and is_exported

    changes = changes_between(before, setup.recipe)
    for change in (change for change in changes if change.key == "run.fork_from"):
        raise InputError(
            f"run.fork_from: {folder} holds a run already, which did not start from {change.new}. "
            "A fork needs a folder of its own: set run.dir."
        )
    moved = {c.key for c in changes if is_object_name(c.old) and outside_mix(c.key) in CODE_KEYS}
    edited = _edited(stored, inputs, but=moved)
    hashed = stored.inputs.keys() & inputs.digests.keys()
    real = [change for change in changes if not change.is_housekeeping(hashed)]
    _refuse_other_adapters(real)
    _refuse_unaccepted(
        setup.recipe,
        folder,
        [c for c in real if not (c.is_tuning and (may_tune or c.key in kept))],
        edited,
    )
    if any(each.key == "model.path" for each in edited) and not before.trainer.lora:
        _log.warning("The run goes on with its checkpoint's weights, not those in model.path.")
    if at_end and (real := [c for c in real if not (names_a_place(c.key) or c.key in kept)]):
        raise InputError(
            f"{folder} has had all its steps, so {real[0].key} would change nothing. Raise "
            "run.steps or run.epochs, or choose another run.dir."
        )
    for exported in () if is_complete else (folder.model, folder.adapter):
        refuse_edited(exported)

    dropped = sum(step > progress.step for step in folder.logged_steps())
    recorded = {c.key: (c.old, c.new) for c in (*edited, *([] if is_complete else changes))}
    recorded.pop("run.dir", None)
    entry = HistoryEntry(step=progress.step, changes=recorded, dropped_steps=dropped)
    lineage = _updated_lineage(stored, setup, inputs, entry)
    lineage.awaits_checkpoint = False
    if is_complete:  # the check of a folder without hashes is still to come
        lineage.steps = stored.steps
        if progress.reference_checksum is not None and "model.path" not in stored.inputs:
            lineage.inputs.pop("model.path", None)
    elif summary is not None and summary not in lineage.summaries:
        lineage.summaries = [*lineage.summaries, summary]
    checkpoint, is_known = folder.checkpoints.path(progress.step), "model.path" in stored.inputs
    return Start(setup, progress, checkpoint, lineage, inputs, True, is_complete, is_known, kept)


def _with_its_tokens(progress: Progress, folder: RunFolder) -> Progress:
    """A checkpoint that holds no count of its sampled tokens gets that of its metrics."""
    if progress.sampled_tokens:
        return progress
    lines = (line for step, line in folder.logged_metrics() if step <= progress.step)
    tokens = sum(line.get("engine/sampled_tokens") or 0 for line in lines)
    return replace(progress, sampled_tokens=tokens)


def _forked(setup: RunSetup, folder: RunFolder, lineage: Lineage, inputs: Inputs) -> Start:
    parent, step = fork_source(setup.recipe)
    if parent.path.resolve() == folder.path.resolve():
        raise InputError("run.fork_from: a fork needs a folder of its own. Set run.dir.")
    stored, before = parent.lineage(), parent.stored_recipe()
    if stored.command != setup.command:
        raise InputError(
            f"run.fork_from: {parent} is a run of `agentrl {stored.command}`. To start from its "
            f"weights alone, set model.path={parent}/model."
        )
    progress = parent.checkpoints.latest() if step is None else parent.checkpoints.whole(step)
    if progress is None:
        raise InputError(f"run.fork_from: {parent} has no checkpoint.")
    progress, changes = _with_its_tokens(progress, parent), changes_between(before, setup.recipe)
    _refuse_other_adapters(changes)
    edited = _edited(stored, inputs)
    _refuse_unaccepted(setup.recipe, parent, [], [e for e in edited if e.key == "model.path"])
    setup.tasks.restore(progress.tasks)
    left = setup.tasks.remaining
    if (setup.steps - progress.step if left is None else left) <= 0:
        raise InputError(
            f"run.fork_from: a fork counts on from its parent's step {progress.step}. Raise "
            "run.steps or run.epochs."
        )
    setup = _with_stored_defaults(setup.resumed(progress), before, stored)
    lineage.task_order = stored.task_order
    lineage.parent = ForkParent(run=str(parent.path.resolve()), step=progress.step)
    recorded = {change.key: (change.old, change.new) for change in (*edited, *changes)}
    entry = HistoryEntry(step=progress.step, changes=recorded)
    lineage = _updated_lineage(lineage, setup, inputs, entry)
    checkpoint, is_known = parent.checkpoints.path(progress.step), "model.path" in stored.inputs
    return Start(setup, progress, checkpoint, lineage, inputs, has_known_model=is_known)


def _with_stored_defaults(setup: RunSetup, before: Recipe, stored: Lineage) -> RunSetup:
    """Defaults that follow the run's length or its engine stay what they were."""
    recipe = setup.recipe
    trainer, loss, run = recipe.trainer, recipe.loss, recipe.run
    if trainer.schedule_steps is None and trainer.has_schedule and before.trainer.has_schedule:
        first = before.trainer.schedule_steps or stored.steps or _length(before, setup)
        if first != setup.steps or before.trainer.schedule_steps:
            trainer = trainer.model_copy(update={"schedule_steps": first})
        if first < setup.steps and trainer.final_lr_ratio == 0:
            raise InputError(
                f"The rate's schedule ends at 0 with step {first}, so later steps would change "
                f"nothing. To stretch it, set trainer.schedule_steps={setup.steps}."
            )
    if loss.engine_correction is None and setup.command == "train":
        had = before.loss.engine_correction or before.engine.default_correction
        if had != recipe.engine.default_correction or before.loss.engine_correction:
            loss = loss.model_copy(update={"engine_correction": had})
        if had == "none" and recipe.rollout.max_staleness > before.rollout.max_staleness:
            raise InputError(
                "rollout.max_staleness: older weights need a correction, and this run's loss has "
                "none. To add it from here on, set loss.engine_correction=cap."
            )
    if run.fork_from is None:
        run = run.model_copy(update={"fork_from": before.run.fork_from})
    if run.keep_best is None:  # or leaving it out would delete that checkpoint
        run = run.model_copy(update={"keep_best": before.run.keep_best})
    kept: dict[str, Any] = {"trainer": trainer, "loss": loss, "run": run}
    return replace(setup, recipe=recipe.model_copy(update=kept))


def _length(before: Recipe, setup: RunSetup) -> int:
    """Of a run whose folder does not say."""
    if before.run.epochs is None:
        return before.run.steps or DEFAULT_STEPS
    rows = setup.chats or setup.training_rows[None] or ()
    return math.ceil(len(rows) * before.run.epochs / setup.tasks_per_step)


def _updated_lineage(
    stored: Lineage, setup: RunSetup, inputs: Inputs, entry: HistoryEntry
) -> Lineage:
    last = stored.history[-1].versions if stored.history else {}
    for name in (name for name in last if entry.versions.get(name, last[name]) != last[name]):
        _log.warning(
            "The run had %s %s, and goes on with %s.", name, last[name], entry.versions[name]
        )
    is_new = entry.versions != last or entry.changes or entry.dropped_steps
    held_out = {
        member or "": sorted(held.keys)
        for member, held in setup.held_out.items()
        if setup.training_rows[member] and setup.members[member].recipe.tasks.eval is None
    }
    model = {key: digest for key, digest in stored.inputs.items() if key == "model.path"}
    updates = {
        "steps": setup.steps,
        "inputs": model | inputs.digests,
        "held_out": held_out,
        "history": [*stored.history, entry] if is_new else stored.history,
    }
    return stored.model_copy(update=updates)


def _edited(stored: Lineage, inputs: Inputs, but: set[str] | None = None) -> list[Change]:
    return [
        Change(name, old, inputs.digests[name])
        for name, old in stored.inputs.items()
        if inputs.digests.get(name, old) != old and name not in (but or ())
    ]


def _refuse_another_command(setup: RunSetup, folder: RunFolder, stored: Lineage) -> None:
    if stored.command != setup.command:
        raise InputError(
            f"{folder} holds a run of `agentrl {stored.command}`. Choose another run.dir."
        )


def _refuse_other_adapters(changes: list[Change]) -> None:
    for change in (change for change in changes if change.key.startswith("trainer.lora")):
        raise InputError(
            f"{change.key}: {change.old!r} in the checkpoint, and {change.new!r} here. To go on "
            "with other adapters, export it, and name that in model.path of another run.dir."
        )


def _refuse_unaccepted(
    recipe: Recipe, folder: RunFolder, changes: list[Change], edited: list[Change]
) -> None:
    lines = {c.key: f"{c.key}: {c.old!r:.200} there, {c.new!r:.200} here" for c in changes}
    for key, _, file in (change.key.partition(":") for change in edited):
        lines.setdefault(key, f"{key}: {file or 'what it names'} has changed")
    if lines := {key: line for key, line in lines.items() if key not in recipe.run.accept}:
        what = "another recipe" if changes else "other inputs"
        again = any("'object:" in line for line in lines.values())
        accept = ",".join([*recipe.run.accept, *lines])
        raise InputError(
            "\n  ".join([f"{folder} holds a run of {what}:", *lines.values()])
            + "\nAn object: is passed from Python. Pass the same one again." * again
            + "\nUndo that, or choose another run.dir. To go on with the change, which the run "
            f"records, add 'run.accept=[{accept}]'."
        )
