"""A checkpoint as `model.path`. It is exported once, since vLLM too needs a Hugging Face folder."""

import json
import logging
from pathlib import Path

from filelock import FileLock
from omegaconf import OmegaConf

from agentrl.config.loading import load_recipe, read_tree
from agentrl.config.schema import Recipe
from agentrl.config.training import ModelConfig
from agentrl.digests import digest_of
from agentrl.errors import InputError
from agentrl.store import atomic
from agentrl.store.folder import RunFolder, named_checkpoint

_log = logging.getLogger(__name__)


def with_checkpoint_exported(recipe: Recipe) -> Recipe:
    """The export outlasts the checkpoint, so a run that began with it can always resume."""
    if recipe.eval.url or (found := named_checkpoint(Path(recipe.model.path))) is None:
        return recipe
    run, step = found
    if not (target := _place(run, step)).is_dir():
        run.require_checkpoint(step, "model.path")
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
    run, step = found
    run.require_checkpoint(step, "model.path")
    base = base_model(run)
    template = recipe.model.chat_template or base.chat_template
    own = {"template_options": recipe.model.template_options, "chat_template": template}
    return recipe.model_copy(update={"model": base.model_copy(update=own)})


def base_model(folder: RunFolder, as_it_was: bool = False) -> ModelConfig:
    """Without the rest of the recipe, whose variables need not be set here."""
    model = OmegaConf.create(read_tree(folder.recipe))["model"]
    try:
        fields = OmegaConf.to_container(model, resolve=True)
    except ValueError as error:
        raise InputError(f"{folder.recipe}: {str(error).splitlines()[0]}") from error
    base = load_recipe({"model": fields}).model
    is_at_hand = Path(base.path).expanduser().is_dir()
    if as_it_was or is_at_hand or folder.stored_recipe().trainer.lora or not folder.model.is_dir():
        return base
    # All but the weights is the same there, and the base may be gone or far away.
    return ModelConfig(path=str(folder.model.absolute()), template_options=base.template_options)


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
