"""Writing a trained model as a Hugging Face folder, or its adapters as a PEFT one."""

import os
from pathlib import Path
from typing import Literal

import torch

from agentrl.config.run import ExportDtype
from agentrl.errors import InputError
from agentrl.metrics.curves import kept_best
from agentrl.model.hf.description import write_description
from agentrl.model.hf.export import export_weights
from agentrl.model.hf.files import ModelFiles, open_model
from agentrl.model.hf.lora import write_adapter
from agentrl.model.hf.weights import stored_dtype, weights_checksum
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.run.checkpoint_models import base_model
from agentrl.run.runtime import Runtime
from agentrl.run.setup.inputs import model_digest
from agentrl.store.checkpoints import Progress
from agentrl.store.exports import exported_folder
from agentrl.store.folder import RunFolder, named_checkpoint
from agentrl.trainer.rank import Rank
from agentrl.trainer.stored_model import StoredModel


def export_trained(runtime: Runtime, folder: RunFolder) -> None:
    trainers, recipe = runtime.trainers, runtime.setup.recipe
    assert trainers is not None
    dtype = _torch_dtype(recipe.run.export_dtype, runtime.files)
    with exported_folder(folder.model) as (partial, hashes):
        hashes |= trainers.run(Rank.export, partial, dtype)
        write_description(runtime.files, runtime.chat.stop_ids, partial, dtype)
    if recipe.trainer.lora is not None:
        with exported_folder(folder.adapter) as (partial, _):
            trainers.run(Rank.write_adapter, partial, recipe.model.path)


def export_checkpoint(
    run: Path,
    target: Path | None,
    adapter: bool = False,
    dtype: ExportDtype = "fp32",
    step: int | Literal["best"] | None = None,
) -> Path:
    """By default the last whole one."""
    folder = RunFolder(run.expanduser())
    if named := named_checkpoint(run):
        if step not in (None, named[1]):
            raise InputError(f"--step: {run} names a step already. Name the run's folder.")
        folder, step = named
    if not (folder.marker.is_file() and folder.checkpoints.steps()):
        raise InputError(f"{run} is not a run folder with a checkpoint.")
    if adapter and (folder.stored_recipe().trainer.lora is None or dtype != "fp32"):
        raise InputError("--adapter needs a run with trainer.lora, and is always fp32.")
    if (number := kept_best(folder) if step == "best" else step) is not None:
        folder.require_checkpoint(number, "export")
    while True:
        progress = (
            folder.checkpoints.latest() if number is None else folder.checkpoints.whole(number)
        )
        assert progress is not None
        name = f"{'adapter' if adapter else 'model'}-{progress.step:06d}"
        if os.path.lexists(place := (target or folder.path / name).expanduser()):
            raise InputError(f"{place} exists already. Name another folder with --to.")
        try:
            write_checkpoint(folder, progress, place, adapter, dtype)
        except OSError:
            if folder.checkpoints.path(progress.step).exists():
                raise  # or else a run that is under way has pruned it, for a later one
        else:
            return place


def write_checkpoint(
    folder: RunFolder,
    progress: Progress,
    target: Path,
    adapter: bool = False,
    dtype: ExportDtype = "fp32",
) -> None:
    """In this process and on the CPU, whatever ranks wrote it, and a file at a time."""
    base, lora = base_model(folder, as_it_was=dtype == "own"), folder.stored_recipe().trainer.lora
    files, base_digest = open_model(base), folder.lineage().inputs.get("model.path")
    if lora is not None and base_digest is None:
        refuse_another_base(files.folder, progress)
    elif lora is not None and base_digest != model_digest(files.folder):
        raise InputError(f"The files in {base.path}, this run's base, have changed.")
    model = StoredModel(files, lora, folder.checkpoints.path(progress.step))
    with exported_folder(target) as (partial, hashes):
        if adapter and lora is not None:
            write_adapter(model.whole_adapters(), lora, base.path, partial)
        else:
            chat = ChatFormat(files.tokenizer, files.eos_ids, base.template_options)
            hashes |= export_weights(model, partial, kind := _torch_dtype(dtype, files))
            write_description(files, chat.stop_ids, partial, kind)


def refuse_another_base(model: Path, progress: Progress) -> None:
    """For a run that has no hash of it."""
    if (checksum := progress.reference_checksum) is not None and checksum != weights_checksum(
        model
    ):
        raise InputError(
            f"The weights in {model} have changed since this run began, and they are its KL "
            "reference or the base of its adapters. Restore them, or choose another run.dir."
        )


def _torch_dtype(dtype: ExportDtype, base: ModelFiles) -> torch.dtype:
    if dtype == "own":
        return stored_dtype(base.folder)
    return torch.bfloat16 if dtype == "bf16" else torch.float32
