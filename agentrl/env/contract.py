"""What an environment is: a Gymnasium environment that talks in text."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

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
    carry `tools` (from `reset`), `success`, `state`, `rewards` (named parts) and `metrics`,
    and from `reset` a `gold_reply`, which the agent is not shown.
    """

    observation_space: gymnasium.Space[Any] = _Anything()
    """Gymnasium requires it. You can keep the default, which accepts anything."""
    action_space: gymnasium.Space[Any] = _Anything()
    """The same for actions."""
    task_files: ClassVar[Literal["any", "both", "none"]] = "any"
    """`none` refuses task files. `both` refuses a file for evaluation without one for training."""
    turn_roles: Sequence[str] = ()
    """The names of the roles that take turns, if there are several.

    `info["role"]` then names the role that sees the observation and replies to it. The reward,
    `info["success"]` and `info["rewards"]` are dicts with an entry for each role that they concern.
    """

    def demonstrate(self, skill: float, rng: np.random.Generator) -> str:
        """The scripted teacher: return what a player of this skill, from 0 to 1, would do now."""
        raise NotImplementedError

    def on_cut(self, ending: str) -> tuple[float, dict[str, Any]] | None:
        """A limit has ended the episode: `max_turns` or `context_full`.

        Return `(reward, info)`, to add what is still owed to the last turn. With None, the episode
        is charged by comparison with its group.
        """
        return None

    def snapshot(self) -> Any:
        """Return the state that `restore` needs, for branching. With None, a branch replays."""
        return None

    def restore(self, snapshot: Any) -> None:
        """Load a snapshot from another instance with the same task. Called after `reset`."""
        raise NotImplementedError("it has `snapshot`, and needs `restore` too")


def has_teacher(env: object) -> bool:
    return getattr(type(env), "demonstrate", Env.demonstrate) is not Env.demonstrate
