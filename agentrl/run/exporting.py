"""Writing a trained model as a Hugging Face folder, or its adapters as a PEFT one."""

import os
from pathlib import Path

import torch
from omegaconf import OmegaConf

from agentrl.config.loading import load_recipe, read_tree
from agentrl.config.training import ModelConfig
from agentrl.errors import InputError
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.description import write_description
from agentrl.model.files import open_model
from agentrl.model.lora import write_adapter
from agentrl.model.weights import weights_checksum, write_weights
from agentrl.rollout.chat_format import ChatFormat
from agentrl.run.inputs import model_digest
from agentrl.run.runtime import Runtime
from agentrl.store.checkpoints import Progress
from agentrl.store.folder import RunFolder
from agentrl.store.written import exported_folder
from agentrl.trainer.rank import Rank
from agentrl.trainer.state_files import load_state

_FILE_BYTES = 2**31


def export_trained(runtime: Runtime, folder: RunFolder) -> None:
    trainers, recipe = runtime.trainers, runtime.setup.recipe
    assert trainers is not None
    with exported_folder(folder.model) as partial:
        trainers.run(Rank.write_weights, partial, torch.float32, _FILE_BYTES)
        write_description(runtime.files, runtime.chat.stop_ids, partial, torch.float32)
    if recipe.trainer.lora is not None:
        with exported_folder(folder.adapter) as partial:
            trainers.run(Rank.write_adapter, partial, recipe.model.path)


def export_checkpoint(
    run: Path, target: Path | None, adapter: bool, bf16: bool, step: int | None = None
) -> Path:
    """By default the last whole one. In this process and on the CPU, whatever ranks wrote it."""
    folder = RunFolder(run := run.expanduser())
    if (run / "checkpoint.json").is_file() and run.name.isdecimal():
        folder, step = RunFolder(run.parent.parent), int(run.name)
    if not (folder.marker.is_file() and folder.checkpoints.steps()):
        raise InputError(f"{run} is not a run folder with a checkpoint.")
    base_digest, lora = (
        folder.lineage().inputs.get("model.path"),
        folder.stored_recipe().trainer.lora,
    )
    if adapter and (lora is None or bf16):
        raise InputError("--adapter needs a run with trainer.lora, and is always fp32.")
    base = _base_model(folder)
    if lora is None and folder.model.is_dir() and not (Path(base.path).expanduser().is_dir()):
        # All but the weights is the same there, and the base may be gone or far away.
        base = ModelConfig(
            path=str(folder.model.absolute()), template_options=base.template_options
        )
    files = open_model(base)
    model = Decoder(files, Build(2, lora=lora))
    progress = _load_trained(model, folder, step)
    if lora is not None and base_digest is None:
        refuse_another_base(files.folder, progress)
    elif lora is not None and base_digest != model_digest(files.folder):
        raise InputError(f"The files in {base.path}, this run's base, have changed.")

    name = f"{'adapter' if adapter else 'model'}-{progress.step:06d}"
    if os.path.lexists(target := (target or folder.path / name).expanduser()):
        raise InputError(f"{target} exists already. Name another folder with --to.")
    with exported_folder(target) as partial:
        if adapter and lora is not None:
            write_adapter(model.whole_adapters(), lora, base.path, partial)
        else:
            dtype = torch.bfloat16 if bf16 else torch.float32
            chat = ChatFormat(files.tokenizer, files.eos_ids, base.template_options)
            write_weights(model.whole_tensors(dtype), partial, _FILE_BYTES)
            write_description(files, chat.stop_ids, partial, dtype)
    return target


def refuse_another_base(model: Path, progress: Progress) -> None:
    """For a run that has no hash of it."""
    if (checksum := progress.reference_checksum) is not None and checksum != weights_checksum(
        model
    ):
        raise InputError(
            f"The weights in {model} have changed since this run began, and they are its KL "
            "reference or the base of its adapters. Restore them, or choose another run.dir."
        )


def _base_model(folder: RunFolder) -> ModelConfig:
    """Without the rest of the recipe, whose variables need not be set here."""
    model = OmegaConf.create(read_tree(folder.recipe))["model"]
    try:
        fields = OmegaConf.to_container(model, resolve=True)
    except ValueError as error:
        raise InputError(f"{folder.recipe}: {str(error).splitlines()[0]}") from error
    return load_recipe({"model": fields}).model


def _load_trained(model: Decoder, folder: RunFolder, step: int | None) -> Progress:
    trained = {f"model.{n}": w.detach() for n, w in model.weights().items() if w.requires_grad}
    while True:
        progress = folder.checkpoints.latest() if step is None else folder.checkpoints.whole(step)
        assert progress is not None
        try:
            load_state(trained, path := folder.checkpoints.path(progress.step), alone=True)
        except OSError:
            if path.exists():  # or else a run that is under way has pruned it, for a later one
                raise
        else:
            return progress
