"""A checkpoint as `model.path`. It is exported once, since vLLM too needs a Hugging Face folder."""

import json
import logging
from pathlib import Path

from filelock import FileLock

from agentrl.config.schema import Recipe
from agentrl.digests import digest_of
from agentrl.errors import InputError
from agentrl.store import atomic
from agentrl.store.folder import RunFolder

_log = logging.getLogger(__name__)


def named_checkpoint(path: Path) -> tuple[RunFolder, int] | None:
    """The run and the step, if `path` has the form of a checkpoint's. It may be gone."""
    for spelling in (path.expanduser(), path.expanduser().resolve()):
        run = RunFolder(spelling.parent.parent)
        is_numbered = spelling.name.isascii() and spelling.name.isdecimal()
        if is_numbered and spelling.parent == run.checkpoints.folder and run.marker.is_file():
            return run, int(spelling.name)
    return None


def refuse_unkept(run: RunFolder, step: int, key: str) -> None:
    if step not in (kept := run.checkpoints.steps()):
        has = f"those of steps {', '.join(map(str, kept))}" if kept else "none"
        raise InputError(f"{key}: {run} has no checkpoint of step {step}. It has {has}.")


def with_checkpoint_exported(recipe: Recipe) -> Recipe:
    """The export outlasts the checkpoint, so a run that began with it can always resume."""
    if recipe.eval.url or (found := named_checkpoint(Path(recipe.model.path))) is None:
        return recipe
    run, step = found
    if not (target := _place(run, step)).is_dir():
        refuse_unkept(run, step, "model.path")
    if step in run.checkpoints.steps():
        try:
            _export_once(run, step, target)
        except OSError as error:
            raise InputError(
                f"model.path: cannot export this checkpoint to {target}: {error}. Put it "
                "elsewhere with `agentrl export --to`, and name that."
            ) from error
    return _with_path(recipe, str(target))


def with_base_of_checkpoint(recipe: Recipe) -> Recipe:
    """For those who need only its shapes and its tokenizer."""
    if (found := named_checkpoint(Path(recipe.model.path))) is None:
        return recipe
    if (exported := _place(*found)).is_dir():
        return _with_path(recipe, str(exported))
    from agentrl.run.exporting import base_model  # it imports torch

    refuse_unkept(*found, "model.path")
    base = base_model(found[0])
    template = recipe.model.chat_template or base.chat_template
    own = {"template_options": recipe.model.template_options, "chat_template": template}
    return recipe.model_copy(update={"model": base.model_copy(update=own)})


def _place(run: RunFolder, step: int) -> Path:
    return run.path / "checkpoint-models" / run.checkpoints.path(step).name


def _export_once(run: RunFolder, step: int, target: Path) -> None:
    """A step that was played again has other files, and is exported again."""
    note = target.with_name(f".{target.name}.source")
    source = digest_of([json.dumps(run.checkpoints.hashes(step), sort_keys=True)])

    def is_done() -> bool:
        return target.is_dir() and note.is_file() and note.read_text() == source

    if is_done():
        return
    from agentrl.run.exporting import write_checkpoint  # it imports torch

    target.parent.mkdir(exist_ok=True)
    with FileLock(target.with_name(".lock")):  # a sweep's runs may all begin with it
        if not is_done():
            _log.warning("Exporting the checkpoint of step %d to %s, once.", step, target)
            write_checkpoint(run, run.checkpoints.whole(step), target)
            atomic.write_text(note, source)


def _with_path(recipe: Recipe, path: str) -> Recipe:
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"path": path})})
