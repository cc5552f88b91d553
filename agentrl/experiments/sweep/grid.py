"""From a sweep's command line to its runs: each arm, with each combination of the values."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.advantages.credit import ESTIMATORS
from agentrl.config.credit import SHARED_OPTIONS
from agentrl.config.loading import load_recipe, parse_overrides, recipe_name
from agentrl.errors import InputError
from agentrl.experiments.argument_lists import split_call, split_list
from agentrl.experiments.sweep.arms import ARM, ESTIMATOR, Settings, folder_name
from agentrl.redaction import blanked_keys, without_secrets

SEED, _DIR = "run.seed", "run.dir"
_MAX_RUNS = 1000


@dataclass(frozen=True)
class Trial:
    """One run."""

    settings: Settings
    overrides: dict[str, Any]
    folder: Path


class _Choice(NamedTuple):
    settings: Settings
    overrides: dict[str, Any]


def plan(
    source: str, arguments: Sequence[str], estimators: str | None, arms: Sequence[str]
) -> tuple[Path, list[Trial]]:
    """The sweep's folder, and its runs seed by seed: one that stops early has tried every arm."""
    listed, named = _listed(arguments), _named(estimators, arms)
    _refuse_clashes(listed, named, has_estimators=estimators is not None)
    seeds = listed.pop(SEED, [_Choice({}, {})])
    axes = [seeds, named or [_Choice({}, {})], *listed.values()]
    if (count := math.prod(map(len, axes))) > _MAX_RUNS:
        raise InputError(
            f"These values make {count:,} runs, and a sweep has at most {_MAX_RUNS:,}."
        )
    roots, trials = set(), []
    for seed, arm, *rest in product(*axes):
        settings = {key: text for each in (arm, *rest) for key, text in each.settings.items()}
        shared = {key: value for each in (seed, *rest) for key, value in each.overrides.items()}
        # The arm's come last, since later overrides win.
        overrides = {key: shared[key] for key in shared if key not in arm.overrides} | arm.overrides
        try:
            run = (recipe := load_recipe(source, overrides)).run
            name, used = arm.settings.get(ARM), recipe.advantage.estimator
            if not arm.overrides and name in ESTIMATORS and name != used:
                raise InputError(f"it would train {used}. Write --estimators {name}.")
        except InputError as error:
            raise in_arm(arm.settings, error) from error
        # A recipe's own run.dir is for a single run.
        where = Path(run.dir or f"runs/{recipe_name(source)}").expanduser()
        roots.add(root := where if _DIR in overrides else Path(f"{where}-sweep"))
        folder = root / folder_name(settings) / f"seed-{run.seed}"
        trials.append(Trial(settings, overrides | {_DIR: str(folder)}, folder))
    if len(roots) > 1:
        raise InputError("run.dir is the folder of the whole sweep. Give one: run.dir=FOLDER.")
    return root, trials


def in_arm(settings: Settings, error: InputError) -> InputError:
    name = settings.get(ARM, settings.get(ESTIMATOR))
    return InputError(f"Arm {name}: {error}" if name else str(error))


def _listed(arguments: Sequence[str]) -> dict[str, list[_Choice]]:
    listed: dict[str, list[_Choice]] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        values = split_list(text)
        if not (key and equals) or (len(values) > 1 and "" in values):
            raise InputError(f"'{argument}' is not key=value or key=a,b, as in run.seed=0,1,2.")
        if key in listed:
            raise InputError(f"{key} is given twice. List its values once, as in {key}=a,b.")
        listed[key] = _choices(key, values, key, varies=len(values) > 1)
    return listed


def _choices(key: str, values: list[str], place: str, varies: bool) -> list[_Choice]:
    if len(values) > _MAX_RUNS:
        raise InputError(
            f"{place}: {len(values):,} values, and a sweep has at most {_MAX_RUNS:,} runs."
        )
    parsed = [parse_overrides(_assignments(key, value)) for value in values]
    if varies and any(_has_a_secret(*pair) for each in parsed for pair in each.items()):
        raise InputError(
            f"{place}: the values that vary name the runs' folders, so none may be a secret. "
            "Put each in a variable, and list '${oc.env:FIRST},${oc.env:SECOND}'."
        )
    if len({repr(sorted(each.items())) for each in parsed}) < len(values):
        raise InputError(f"{place}: a value is listed twice in {','.join(values)}.")
    return [
        _Choice({key: value} if varies and key != SEED else {}, overrides)
        for value, overrides in zip(values, parsed, strict=True)
    ]


def _assignments(key: str, value: str) -> list[str]:
    """An estimator's options become the recipe's keys for them."""
    if key != ESTIMATOR:
        return [f"{key}={value}"]
    name, options = split_call(value)
    assignments = [f"{key}={name}"]
    for option in _checked(options, name):
        is_shared = option.partition("=")[0] in SHARED_OPTIONS
        assignments.append(f"advantage.{'' if is_shared else 'options.'}{option}")
    return assignments


def _checked(items: list[str], place: str) -> list[str]:
    if len(parse_overrides(items)) < len(items):
        raise InputError(f"{place}: a key is given twice.")
    return items


def _named(estimators: str | None, arms: Sequence[str]) -> list[_Choice]:
    named = []
    if estimators is not None:
        if "" in (items := split_list(estimators)):
            raise InputError(f"--estimators: '{estimators}' has an empty entry.")
        named = _choices(ESTIMATOR, items, "--estimators", varies=True)
    for text in arms:
        name, items = split_call(text.strip())
        if not re.fullmatch(r"\w[\w.+ -]{0,59}", name := name.strip()):
            raise InputError(
                "--arm: write a name of up to 60 letters, digits, spaces and _.+-, and then any "
                f"overrides, as in 'slow(trainer.lr=1e-4, run.steps=200)'. Got '{name:.20}'."
            )
        named.append(_Choice({ARM: name}, parse_overrides(_checked(items, f"--arm {name}"))))
    names = [name for each in named for name in each.settings.values()]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"Two arms are called {name}.")
    return named


def _refuse_clashes(
    listed: dict[str, list[_Choice]], named: list[_Choice], has_estimators: bool
) -> None:
    if has_estimators and ESTIMATOR in listed:
        raise InputError(f"Give --estimators or {ESTIMATOR}=, not both.")
    varied = {key for own in listed.values() if len(own) > 1 for c in own for key in c.overrides}
    for arm in named:
        own = arm.overrides.get("run")
        keys = {*arm.overrides, *(f"run.{key}" for key in (own if isinstance(own, dict) else ()))}
        for key in sorted(keys & {SEED, _DIR}):
            raise in_arm(arm.settings, InputError(f"all arms share {key}. Give it outside."))
        for key in sorted(keys & varied):
            raise in_arm(arm.settings, InputError(f"it sets {key}, which the sweep also varies."))


def _has_a_secret(key: str, value: Any) -> bool:
    if isinstance(value, str) and re.fullmatch(r"\$\{[\w.:]+\}", value):
        return False
    for part in reversed(key.split(".")):
        value = {part: value}
    return any(blanked_keys(without_secrets(value)))
