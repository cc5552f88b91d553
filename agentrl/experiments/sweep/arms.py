"""A sweep's folder: its arms, their names and their runs."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from agentrl.errors import InputError
from agentrl.seeds import derive_seed
from agentrl.store import atomic
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import SavedRun
from agentrl.textfiles import read_text

ARM, ESTIMATOR = "arm", "advantage.estimator"
ARMS_FILE = "sweep-arms.json"

Settings = dict[str, str]
"""The keys that vary, but for the seed, with their values as typed. `arm` has an `--arm`'s name."""


@dataclass(frozen=True)
class Arm:
    """Runs that differ only in their seed."""

    settings: Settings
    folder: Path
    runs: dict[int, SavedRun]
    """By seed, finished or not."""

    @property
    def name(self) -> str:
        return name_of(self.settings)


class _Listed(BaseModel):
    settings: Settings


def labels_of(settings: Mapping[str, str]) -> list[str]:
    """The parts of an arm's name."""
    labels = [
        text if key in (ARM, ESTIMATOR) else f"{key}={text}" for key, text in settings.items()
    ]
    return labels or ["default"]


def name_of(settings: Mapping[str, str]) -> str:
    return " ".join(labels_of(settings))


def folder_name(settings: Mapping[str, str]) -> str:
    name = ",".join(f"{key}={value}" for key, value in sorted(settings.items()))
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", name)[-180:]
    return name if safe == name else f"{safe}-{derive_seed(name, bits=24):06x}"


def arms_in(root: Path) -> list[Arm]:
    """Those with a run, from every sweep in the folder, in the order in which they were named."""
    listed = {folder_name(settings): settings for settings in listed_settings(root)}
    listed.setdefault("", {})
    for folder in sorted(root.glob("*=*/")):  # an older sweep listed only its last command's
        listed.setdefault(folder.name, {ARM: folder.name.removeprefix(f"{ARM}=")})
    arms = [Arm(own, root / name, runs_by_seed(root / name)) for name, own in listed.items()]
    return [arm for arm in arms if arm.runs]


def arm_names(runs: Iterable[Path]) -> dict[Path, str]:
    """For those of the run folders that are in a sweep."""
    above = {up for run in runs if run.name.startswith("seed-") for up in run.parents[:2]}
    roots = (up for up in above if (up / ARMS_FILE).exists() or (up / "sweep.md").exists())
    arms = (arm for root in sorted(roots) for arm in arms_in(root))
    return {run.folder.path: arm.name for arm in arms for run in arm.runs.values()}


def runs_by_seed(folder: Path) -> dict[int, SavedRun]:
    paths = (marker.parent for marker in folder.glob("seed-*/run.json"))
    seeds = {int(m[1]): path for path in paths if (m := re.fullmatch(r"seed-(\d+)", path.name))}
    return {seed: SavedRun(RunFolder(seeds[seed])) for seed in sorted(seeds)}


def listed_settings(root: Path) -> list[Settings]:
    for path in (root / ARMS_FILE, root / "sweep.json"):  # older sweeps have only the second
        if path.is_file():
            try:
                listed = TypeAdapter(list[_Listed]).validate_json(read_text(path))
            except ValidationError as error:
                raise InputError(
                    f"{path} is not a sweep's list of arms: {error.errors()[0]['msg']}. Restore "
                    "it, or delete the sweep* files: the sweep's command writes them again."
                ) from error
            return [each.settings for each in listed]
    return []


def record_arms(root: Path, new: Iterable[Settings]) -> None:
    """Before they train, so that a sweep that is stopped has its names too."""
    by_folder = {folder_name(each): each for each in (*listed_settings(root), *new)}
    listed = [{"settings": settings} for settings in by_folder.values()]
    atomic.write_text(root / ARMS_FILE, json.dumps(listed, indent=2) + "\n")
