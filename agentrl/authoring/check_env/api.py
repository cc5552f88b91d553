"""`check-env`, as a command and as one call in a test."""

import os
import warnings
from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any

from agentrl.authoring.check_env.checker import Checker
from agentrl.authoring.check_env.findings import Check, Report
from agentrl.authoring.env_setup import EnvSetup, make_env_setups
from agentrl.authoring.single_role import role_setups, why_out_of_reach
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
    """Run `agentrl check-env` from a test. A failure raises AssertionError, and a warning warns.

    `env` is a class, an `env.id` or a recipe. Override recipe keys as in `env={"options":
    {"guesses": 3}}`. `skip` names checks to ignore.
    """
    reports = run_checks(env, overrides, None if tokenizer is None else str(tokenizer), skip)
    if failed := [str(report) for report in reports if report.failed]:
        raise AssertionError("\n".join(["", *failed]))
    for report in reports:
        for finding in report.findings:
            warnings.warn(f"{report.name}, {finding}", stacklevel=2)


def run_checks(
    env: object, overrides: Mapping[str, Any], tokenizer: str | None, skip: Collection[str]
) -> list[Report]:
    """A report, or one for each member of a mix and each role that the policy plays."""
    for check in skip:
        if check not in set(Check):
            raise InputError(f"--skip: there is no check '{check}'. {suggest(check, Check)}")

    async def examine(setup: EnvSetup) -> Report:
        if (reason := await why_out_of_reach(setup)) is not None:
            return Report(setup.name, skipped=dict.fromkeys(Check, reason))
        report = await Checker(setup, tokenizer, skip).run()
        report.skipped |= {Check(check): "as asked" for check in skip}
        return report

    async def examine_all() -> list[Report]:
        reports = []
        for setup in await make_env_setups(env, overrides):
            with closing(setup):
                reports += [await examine(role) for role in await role_setups(setup)]
        return reports

    return run_interruptibly(examine_all())
