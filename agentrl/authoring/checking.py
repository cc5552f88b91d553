"""`check-env`, as a command and as one call in a test."""

import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import gymnasium

from agentrl.authoring.examination import Examination
from agentrl.authoring.findings import Check, Report
from agentrl.authoring.trial import open_trial
from agentrl.errors import InputError, suggest
from agentrl.run.interrupts import run_interruptibly


def check_env(
    env: str | os.PathLike[str] | type,
    /,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    skip: Collection[str] = (),
    **overrides: Any,
) -> None:
    """`agentrl check-env` for a test: a failure is an AssertionError, and a warning is warned.

    `env` is a class, an `env.id` or a recipe. Override as in `env={"options": {"guesses": 3}}`.
    """
    with _named(env) as name:
        report = run_checks(name, overrides, None if tokenizer is None else str(tokenizer), skip)
    if report.failed:
        raise AssertionError(f"\n{report}")
    for finding in report.findings:
        warnings.warn(f"{report.name}, {finding}", stacklevel=2)


def run_checks(
    name: str, overrides: Mapping[str, Any], tokenizer: str | None, skip: Collection[str]
) -> Report:
    for check in skip:
        if check not in set(Check):
            raise InputError(f"--skip: there is no check '{check}'. {suggest(check, Check)}")

    async def check_all() -> Report:
        async with open_trial(name, overrides) as trial:
            return await Examination(trial, tokenizer).run()

    report = run_interruptibly(check_all())
    report.findings = [finding for finding in report.findings if finding.check not in skip]
    report.skipped |= {Check(check): "as asked" for check in skip}
    return report


@contextmanager
def _named(env: str | os.PathLike[str] | type) -> Iterator[str]:
    if isinstance(env, str | os.PathLike):
        yield os.fspath(env)
        return
    if not isinstance(env, type):
        raise InputError(
            f"check_env builds its own instances. Pass the class {type(env).__name__}."
        )
    name, creator = env.__name__, cast(Any, env)
    while name in gymnasium.registry:
        name += "_"
    gymnasium.register(name, entry_point=creator)
    try:
        yield name
    finally:
        del gymnasium.registry[name]
