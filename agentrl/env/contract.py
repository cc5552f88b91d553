"""What an environment is: a Gymnasium environment that talks in text."""

from typing import Any

import gymnasium
import numpy as np


class _Anything(gymnasium.Space[Any]):
    def contains(self, x: Any) -> bool:
        return True

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Anything)


class Env(gymnasium.Env[Any, Any]):
    """Write `reset` and `step` as in Gymnasium. Any method may be `async`.

    `reset` gets the group's seed, `options["task"]` (the task's row, or None) and
    `options["split"]` (`train` or `eval`). An observation is text or a list of messages. `info` may
    carry `tools` (from `reset`), `success`, `state`, `rewards` (named parts) and `metrics`.
    """

    observation_space: gymnasium.Space[Any] = _Anything()
    action_space: gymnasium.Space[Any] = _Anything()

    def demonstrate(self, skill: float, rng: np.random.Generator) -> str:
        """The teacher hook: what a player of this skill, from 0 to 1, would do now."""
        raise NotImplementedError


def has_teacher(env: object) -> bool:
    return getattr(type(env), "demonstrate", Env.demonstrate) is not Env.demonstrate
