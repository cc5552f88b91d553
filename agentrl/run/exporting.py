"""Writing a trained model as a Hugging Face folder, or its adapters as a PEFT one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from agentrl.errors import InputError
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.files import ModelFiles, open_model
from agentrl.model.lora import write_adapter
from agentrl.model.weights import weights_checksum, write_description, write_weights
from agentrl.run.runtime import Runtime
from agentrl.store import atomic
from agentrl.store.folder import RunFolder
from agentrl.trainer.rank import Rank
from agentrl.trainer.state_files import load_state

_FILE_BYTES = 2**31


def export_trained(runtime: Runtime, folder: RunFolder) -> None:
    trainers, recipe = runtime.trainers, runtime.setup.recipe
    assert trainers is not None
    with _model_folder(folder.model, runtime.files, torch.float32) as partial:
        trainers.run(Rank.write_weights, partial, torch.float32, _FILE_BYTES)
    if recipe.trainer.lora is not None:
        with _new_folder(folder.adapter) as partial:
            trainers.run(Rank.write_adapter, partial, recipe.model.path)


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
    if adapter and trainer.lora is not None:
        with _new_folder(target) as partial:
            write_adapter(model.whole_adapters(), trainer.lora, recipe.model.path, partial)
    else:
        with _model_folder(target, files, dtype) as partial:
            write_weights(model.whole_tensors(dtype), partial, _FILE_BYTES)
    return target


@contextmanager
def _model_folder(target: Path, source: ModelFiles, dtype: torch.dtype) -> Iterator[Path]:
    """Yields where the weights go."""
    with _new_folder(target) as partial:
        yield partial
        write_description(source, partial, dtype)


@contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    with atomic.replacing(target) as partial:
        partial.mkdir()
        yield partial.resolve()  # a rank may be in another working directory
