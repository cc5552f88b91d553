"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_MESSAGE = 4000


class InputError(ValueError):
    """A recipe, file or argument is wrong. Commands print it and exit with 2."""


class AbsentError(InputError):
    """What a recipe names is not on this machine. A dry run says so, and goes on."""


class RunError(RuntimeError):
    """A run cannot go on. Commands print it and exit with 1."""


class ActionError(Exception):
    """Raise it when a grader breaks on a reply, and you cannot tell which of the two is at fault.

    The episode is forfeited: it earns no more than the worst of its group. If no episode of the
    group finishes, they all fail instead. For a reply that you know is bad, pay a low reward.
    """


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the right ones."""
    choices = sorted(known)
    reordered = [choice for choice in choices if sorted(choice) == sorted(name)]
    if close := reordered or get_close_matches(name, choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def shortened(message: str) -> str:
    """Its end stays too, since that often says where it happened."""
    if (extra := len(message) - _MAX_MESSAGE) <= 0:
        return message
    half = _MAX_MESSAGE // 2
    return f"{message[:half]} [cut: {extra:,} characters] {message[-half:]}"


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
