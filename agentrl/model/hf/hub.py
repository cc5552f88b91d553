"""Finding a model's folder, here or on a hub. It needs neither torch nor transformers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tqdm import tqdm

from agentrl.config.training import ModelConfig
from agentrl.errors import AbsentError, InputError

ONE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
"""They go with a vision tower."""
PROCESSORS_TEMPLATE = "chat_template.json"
DESCRIPTION = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    *PROCESSORS,
    PROCESSORS_TEMPLATE,
)


class _NoBar(tqdm):  # type: ignore[misc]
    """The hub's own bars would garble the progress display, and fill logs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def locate_model(model: ModelConfig) -> Path:
    """With its weights, under whatever names its index gives them."""
    folder = locate(model, [*DESCRIPTION, INDEX, ONE_FILE])
    if all((folder / name).is_file() for name in weight_files(folder)):
        return folder
    return locate(model, [*DESCRIPTION, INDEX, *weight_files(folder)])


def weight_files(folder: Path) -> list[str]:
    if (folder / ONE_FILE).is_file() or not (folder / INDEX).is_file():
        return [ONE_FILE]
    try:
        return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / INDEX} is no index of weights.") from error


def model_files(folder: Path) -> list[Path]:
    """Those that decide what it is. A cache may lack a vocabulary that tokenizer.json replaces."""
    unread = ("vocab.json", "merges.txt", "tokenizer.model") * (folder / "tokenizer.json").exists()
    if not any((folder / name).exists() for name in PROCESSORS):
        unread += (PROCESSORS_TEMPLATE,)
    names = [
        name for name in (*DESCRIPTION, *weight_files(folder)) if name not in unread + PROCESSORS
    ]
    return [folder / name for name in names if (folder / name).is_file()]


def refuse_adapters(folder: Path) -> None:
    for config in (*folder.glob("adapter_config.json"), *folder.glob("*/adapter_config.json")):
        raise InputError(
            f"model.path: {config.parent} holds a LoRA adapter, which would not be applied. Name "
            "the merged model, as in a run's model/, or move the adapter away."
        )


def local_folder(path: str) -> Path | None:
    """None for a name on a hub. What looks like a path is not sent there."""
    if (local := Path(path).expanduser()).is_dir():
        return local.absolute()
    if local.is_absolute() or path.startswith(".") or Path(local.parts[0]).is_file():
        raise AbsentError(f"model.path: there is no folder {path}.")
    return None


def locate(model: ModelConfig, names: Sequence[str]) -> Path:
    """Of a model on a hub, only these files are downloaded."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if local := local_folder(path := model.path):
        if model.revision is not None:
            raise InputError(f"model.revision is for a model on a hub, and {path} is a folder.")
        return local
    hub, download = "Hugging Face", partial(snapshot_download, tqdm_class=_NoBar)
    if model.hub == "modelscope":
        try:
            hub, download = "ModelScope", import_module("modelscope").snapshot_download
        except ImportError as error:
            raise InputError("model.hub: ModelScope needs `pip install modelscope`.") from error
    try:
        return Path(str(download(path, revision=model.revision, allow_patterns=list(names))))
    except Exception as error:
        # Offline, what transformers has cached is enough, though the hub calls it incomplete.
        with suppress(ValueError):
            cached = try_to_load_from_cache(path, "config.json", revision=model.revision)
            if isinstance(cached, str) and model.hub == "huggingface":
                return Path(cached).parent
        at = f" at the revision {model.revision}" if model.revision else ""
        raise AbsentError(
            f"model.path: '{path}' is not a folder, and {hub} did not provide it{at} "
            f"({type(error).__name__}). Check the name, the network and your access to the model."
        ) from error
