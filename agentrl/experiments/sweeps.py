"""A run for each combination of some recipe keys' values."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from agentrl.config.loading import load_recipe, parse_overrides, recipe_name
from agentrl.errors import InputError, RunError
from agentrl.experiments.argument_lists import split_list
from agentrl.experiments.sweep_results import Variant, write_results
from agentrl.metrics.terminal import Display
from agentrl.model.hub import local_folder
from agentrl.redaction import blanked_keys, without_secrets
from agentrl.run import api
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.resuming import find_start
from agentrl.run.setup import make_setup
from agentrl.seeds import derive_seed
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import SavedRun, runs_under

_SEED = "run.seed"
_MAX_RUNS = 1000


@dataclass(frozen=True)
class _Cell:
    settings: dict[str, str]
    """The keys that vary, but for the seed, with their values as typed."""
    overrides: dict[str, Any]
    folder: Path


def sweep(source: str, arguments: Sequence[str]) -> Path:
    """Train or resume each run in turn, and compare them. Returns the sweep's folder."""
    choices, display, failures = _choices(arguments), Display(), []
    if (count := math.prod(map(len, choices.values()))) > _MAX_RUNS:
        raise InputError(
            f"These values make {count:,} runs, and a sweep has at most {_MAX_RUNS:,}."
        )
    display.say(f"Checking {count} runs")
    folder, cells = _cells(source, choices)
    run_interruptibly(_check(source, cells))
    finished: dict[str, Variant] = {}
    for number, cell in enumerate(cells, start=1):
        display.say(f"\nRun {number} of {len(cells)}: {cell.folder}", "bold")
        try:
            api.train(source, **cell.overrides)
        except (InputError, RunError) as error:  # one that diverges must not cost the others
            display.say(f"Error: {error}", "red")
            failures.append(f"  {cell.folder}: {str(error).splitlines()[0]}")
        else:
            variant = finished.setdefault(json.dumps(cell.settings), Variant(cell.settings, []))
            variant.runs.append(SavedRun.at(cell.folder))
    if finished:
        display.say("\n" + write_results(list(finished.values()), folder))
        display.say(f"The table and the curves are in {folder}. See: agentrl view {folder}")
    if failures:
        heading = f"{len(failures)} of {len(cells)} runs failed. The same command tries them again."
        raise RunError("\n".join([heading, *failures]))
    return folder


def _choices(arguments: Sequence[str]) -> dict[str, list[str]]:
    choices: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        values = split_list(text)
        if not (key and equals) or (len(values) > 1 and "" in values):
            raise InputError(f"'{argument}' is not key=value or key=a,b, as in run.seed=0,1,2.")
        if key in choices:
            raise InputError(f"{key} is given twice. List its values once, as in {key}=a,b.")
        if len(values) > _MAX_RUNS:
            raise InputError(
                f"{key}: {len(values):,} values, and a sweep has at most {_MAX_RUNS:,} runs."
            )
        parsed = [parse_overrides([f"{key}={value}"]) for value in values]
        if len(values) > 1 and any(_has_a_secret(key, each[key]) for each in parsed):
            raise InputError(
                f"{key}: the values that vary name the runs' folders, so none may be a secret. "
                "Put each in a variable, and list '${oc.env:FIRST},${oc.env:SECOND}'."
            )
        if len(set(map(repr, parsed))) < len(values):
            raise InputError(f"{key}: a value is listed twice in {text}.")
        choices[key] = values
    return choices


def _has_a_secret(key: str, value: Any) -> bool:
    if isinstance(value, str) and re.fullmatch(r"\$\{[\w.:]+\}", value):
        return False
    for part in reversed(key.split(".")):
        value = {part: value}
    return any(blanked_keys(without_secrets(value)))


def _cells(source: str, choices: Mapping[str, list[str]]) -> tuple[Path, list[_Cell]]:
    """Seed by seed, so that a sweep that is stopped early has tried every setting."""
    keys = sorted(choices, key=lambda key: key != _SEED)
    roots, cells = set(), []
    for values in product(*(choices[key] for key in keys)):
        typed = dict(zip(keys, values, strict=True))
        overrides = parse_overrides([f"{key}={value}" for key, value in typed.items()])
        run = load_recipe(source, overrides).run
        # A recipe's own run.dir is for a single run.
        where = Path(run.dir or f"runs/{recipe_name(source)}").expanduser()
        roots.add(root := where if "run.dir" in typed else Path(f"{where}-sweep"))
        settings = {key: typed[key] for key in keys if len(choices[key]) > 1 and key != _SEED}
        folder = root / _folder_name(settings) / f"seed-{run.seed}"
        cells.append(_Cell(settings, overrides | {"run.dir": str(folder)}, folder))
    if len(roots) > 1:
        raise InputError("run.dir is the folder of the whole sweep. Give one: run.dir=FOLDER.")
    if RunFolder(root).recipe.exists():
        raise InputError(f"{root} holds a single run. Give the sweep another run.dir.")
    for name in () if runs_under(root) else ("sweep.md", "sweep.json", "sweep.png"):
        if (root / name).exists():
            raise InputError(f"{root} holds no sweep, and one would overwrite {name} in it.")
    return root, cells


def _folder_name(settings: Mapping[str, str]) -> str:
    name = ",".join(f"{key}={value}" for key, value in sorted(settings.items()))
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]", "_", name)[-180:]
    return name if safe == name else f"{safe}-{derive_seed(name, bits=24):06x}"


async def _check(source: str, cells: Sequence[_Cell]) -> None:
    """So that a mistake in the last run shows now, and not after the others have trained."""
    from agentrl.trainer.losses import PolicyLoss  # torch is slow to import

    kept: dict[str, dict[str, Any]] = {}  # by the cells' settings
    for cell in cells:
        recipe = load_recipe(source, cell.overrides)
        PolicyLoss(recipe.loss)
        local_folder(recipe.model.path)
        with closing(await make_setup("train", recipe, cell.folder.name)) as setup:
            # Runs that were tuned on their way could not be compared with new ones.
            start = find_start(setup, RunFolder(setup.directory), may_tune=False)
        if start.is_own:
            kept[json.dumps(cell.settings)] = start.kept
    for cell in cells:  # new runs get the schedule and the loss that the earlier ones keep
        own = kept.get(json.dumps(cell.settings), next(iter(kept.values()), {}))
        if not RunFolder(cell.folder).checkpoints.steps():
            cell.overrides.update({key: own[key] for key in own if key not in cell.settings})
