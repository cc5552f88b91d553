"""What the adapters of other people's packages share."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from agentrl import InputError


def require(module: str, requirement: str) -> None:
    # The message names no extra, since pip would look for `agentrl[...]` on PyPI.
    if find_spec(module) is None:
        raise InputError(f"{module} is not installed. Run: pip install '{requirement}'")


def refuse_unknown(owner: str, kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            choices = f"Choose from: {', '.join(sorted(known))}." if known else "It has none."
            hint = f"Did you mean '{close[0]}'?" if close else choices
            raise InputError(f"{owner} has no {kind} '{name}'. {hint}")
