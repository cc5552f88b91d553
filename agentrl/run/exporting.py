"""Writing a trained model as a Hugging Face folder, or its adapters as a PEFT one."""

from pathlib import Path

import torch

from agentrl.errors import InputError
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.files import ModelFiles, open_model
from agentrl.model.lora import write_adapter as write_peft
from agentrl.model.weights import weights_checksum, write_description, write_weights
from agentrl.store import atomic
from agentrl.store.folder import RunFolder
from agentrl.trainer.rank import Rank, TrainerGroup
from agentrl.trainer.state_files import load_state

_FILE_BYTES = 2**31


def write_model(
    trainers: TrainerGroup, source: ModelFiles, target: Path, dtype: torch.dtype
) -> None:
    with atomic.replacing(target) as partial:
        partial.mkdir()
        trainers.run(Rank.write_weights, partial.resolve(), dtype, _FILE_BYTES)
        write_description(source, partial, dtype)


def write_adapter(trainers: TrainerGroup, base_model: str, target: Path) -> None:
    with atomic.replacing(target) as partial:
        partial.mkdir()
        trainers.run(Rank.write_adapter, partial.resolve(), base_model)


def export_checkpoint(
    run: Path, target: Path | None, adapter: bool, bf16: bool, step: int | None = None
) -> Path:
    """By default the last whole one. In this process and on the CPU, whatever ranks wrote it."""
    folder = RunFolder(run.expanduser())
    if not folder.recipe.is_file() or (progress := folder.checkpoints.latest()) is None:
        raise InputError(f"{run} is not a run folder with a checkpoint.")
    folder.command()  # refuses a newer format
    recipe = folder.stored_recipe()
    trainer = recipe.trainer
    if adapter and (trainer.lora is None or bf16):
        raise InputError("--adapter needs a run with trainer.lora, and is always fp32.")
    kind = "adapter" if adapter else "model"
    target = (target or folder.path / f"{kind}-{step or progress.step:06d}").expanduser()
    if target.exists():
        raise InputError(f"{target} exists already. Name another folder with --to.")
    files = open_model(recipe.model)
    if trainer.lora is not None and weights_checksum(files.folder) != progress.reference_checksum:
        raise InputError(f"The weights in {recipe.model.path}, this run's base, have changed.")
    model = Decoder(files, Build(2, lora=trainer.lora))
    dtype = torch.bfloat16 if bf16 else torch.float32
    trained = {f"model.{n}": w.detach() for n, w in model.weights().items() if w.requires_grad}
    load_state(trained, folder.checkpoints.path(step or progress.step), alone=True)
    with atomic.replacing(target) as partial:
        partial.mkdir()
        if adapter and trainer.lora is not None:
            write_peft(model.whole_adapters(), trainer.lora, recipe.model.path, partial)
        else:
            write_weights(model.whole_tensors(dtype), partial, _FILE_BYTES)
            write_description(files, partial, dtype)
    return target
