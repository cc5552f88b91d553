"""Checking what an environment with several roles returns, and giving each role its share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from agentrl.config.playing import ROLE_NAME, EnvConfig
from agentrl.env.outcomes import ContractError, Outcome, step_outcome, with_checked_tools
from agentrl.env.pools import EnvHandle
from agentrl.env.running import RunningEnv
from agentrl.errors import InputError

_BY_ROLE = ("success", "is_success", "rewards")


def checked_roles(env_id: str, roles: Any) -> tuple[str, ...]:
    """Of an environment's attribute. Most have none."""
    names: Sequence[Any] = roles if isinstance(roles, list | tuple) else [None]
    are_names = all(isinstance(name, str) and re.fullmatch(ROLE_NAME, name) for name in names)
    if not are_names or len(set(names)) < len(names) or len(names) == 1:
        raise InputError(
            f"env.id: the `turn_roles` of {env_id} must be a list of two or more different names, "
            f"made of letters, digits, _ and -. It is {roles!r:.100}."
        )
    return tuple(names)


class RunningGame(RunningEnv):
    """Its outcomes have a `role`, and their rewards are in `by_role`."""

    def __init__(self, roles: Sequence[str], config: EnvConfig, handle: EnvHandle) -> None:
        super().__init__(config, handle)
        self._roles = roles

    def _checked_step(self, result: object) -> Outcome:
        match result:
            case [observation, reward, terminated, truncated, Mapping() as info]:
                common = {key: value for key, value in info.items() if key not in _BY_ROLE}
            case _:
                return step_outcome(result)  # which says what is wrong
        shared = with_checked_tools(step_outcome((observation, 0, terminated, truncated, common)))
        role = None if shared.terminated or shared.truncated else info.get("role")
        if not (shared.terminated or shared.truncated or role in self._roles):
            raise ContractError(f"info['role'] must be one of {', '.join(self._roles)}", role)
        # Any other number could mean the mover's reward, or the policy's.
        is_zero = isinstance(reward, Real) and reward == 0
        rewards = self._by_role("the reward", {} if is_zero else reward)
        given = [key for key in _BY_ROLE if info.get(key) is not None]
        keyed = {key: self._by_role(f"info['{key}']", info[key]) for key in given}

        def share(name: str) -> Outcome:
            own = {key: values[name] for key, values in keyed.items() if name in values}
            paid = step_outcome(("", rewards.get(name, 0), False, False, own))
            earned: Any = {"reward": paid.reward, "rewards": paid.rewards, "success": paid.success}
            return replace(shared, info={**shared.info, **own}, **earned)

        return replace(shared, role=role, by_role={name: share(name) for name in self._roles})

    def _by_role(self, what: str, value: object) -> Mapping[str, Any]:
        if not (isinstance(value, Mapping) and value.keys() <= set(self._roles)):
            raise ContractError(f"{what} must be a dict by role ({', '.join(self._roles)})", value)
        return value
