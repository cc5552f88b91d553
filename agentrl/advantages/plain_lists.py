"""Trying an estimator on one group that is written out by hand."""

from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from agentrl.advantages.credit import load_estimator
from agentrl.advantages.trajectory import Floats, Trajectory
from agentrl.errors import InputError


def estimate(
    name: str,
    rewards: Sequence[Sequence[float]],
    states: Sequence[Sequence[str | None]] | None = None,
    *,
    tokens: Sequence[Sequence[int]] | None = None,
    values: Sequence[Sequence[float]] | None = None,
    final_values: Sequence[float] | None = None,
    **options: Any,
) -> list[list[Any]]:
    """Run an estimator on one group of plain lists, and return each turn's advantage.

    `name` is an `advantage.estimator`, and `options` are its arguments. `rewards` has a list of
    turn rewards for each episode. `states`, `tokens` (1 by default), `values` and the result have
    the same shape. `final_values` has one number for each episode: the value to bootstrap from if
    the episode was truncated, and otherwise 0.
    """
    if not all(isinstance(episode, Sized) for episode in rewards):
        raise InputError("rewards must have a list for each episode, as in [[1], [0]].")
    lengths = [len(episode) for episode in rewards]
    for label, given in {"states": states, "tokens": tokens, "values": values}.items():
        if given is not None and [len(episode) for episode in given] != lengths:
            raise InputError(f"{label} must have an entry for each reward.")
    if final_values is not None and len(final_values) != len(rewards):
        raise InputError("final_values must have an entry for each episode.")
    group = [
        Trajectory(
            rewards=_finite("Rewards", rewards[i]),
            states=[None] * length if states is None else states[i],
            tokens=np.array([1] * length if tokens is None else tokens[i], dtype=np.int64),
            values=None if values is None else _finite("Values", values[i]),
            final_value=0.0 if final_values is None else final_values[i],
        )
        for i, length in enumerate(lengths)
    ]
    (credits,) = load_estimator(name, options)([group])
    return [[np.asarray(credit).tolist() for credit in episode] for episode in credits]


def _finite(label: str, numbers: Sequence[float]) -> Floats:
    with suppress(TypeError, ValueError):
        if np.isfinite(array := np.array(numbers, dtype=np.float64)).all():
            return array
    raise InputError(f"{label} must be finite numbers, got {list(numbers)}.")
