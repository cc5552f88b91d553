"""One role of a game as an environment of its own, so that every check applies to each role."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import Any

from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.made_up_actions import plausible_action
from agentrl.env.outcomes import Outcome
from agentrl.env.pools import EnvHandle
from agentrl.env.roles import RunningGame
from agentrl.env.running import RunningEnv
from agentrl.env.tasks.source import Task
from agentrl.episode import Action, Ending, Episode, EpisodeError
from agentrl.rollout.loop import new_episode, turn_seed
from agentrl.rollout.players import Player, Respond, teacher_player
from agentrl.seeds import derive_seed

_ATTEMPTS = 20


class NoTurnError(EpisodeError):
    """The game keeps ending before the role's first turn."""


async def role_setups(setup: EnvSetup) -> list[EnvSetup]:
    """A setup for each of the policy's roles. No model plays the others, so that games repeat."""
    if (players := setup.players) is None:
        return [setup]
    rival = teacher_player(0.0) if await _has_teacher(setup, players.roles) else _guesser
    others = dict.fromkeys(players.policy_roles, rival)
    for role, config in setup.env.players.items():
        others[role] = players.fixed[role] if config.model is None else _guesser
    return [
        replace(setup, name=f"{setup.name} as {role}", pool=_RolePool(setup, role, others))
        for role in players.policy_roles
    ]


async def why_out_of_reach(setup: EnvSetup) -> str | None:
    """A role that never gets a turn cannot be checked, which is no fault of the game."""
    for task in setup.tasks.peek(4) if setup.players else ():
        try:
            async with setup.instance() as env:
                await env.reset(task)
        except EpisodeError as error:
            return str(error) if isinstance(error, NoTurnError) else None
    return None


async def _has_teacher(setup: EnvSetup, roles: Sequence[str]) -> bool:
    try:
        async with setup.pool.acquire() as handle, RunningGame(roles, setup.env, handle) as game:
            await game.reset(setup.tasks.peek(1)[0])
            await game.demonstrate(0.0, seed=0)
    except EpisodeError:  # the checks say what else may be wrong
        return False
    return True


def _guesser(episode: Episode, env: RunningEnv) -> Respond:
    rng, task = Random(turn_seed(episode, 0)), Task("train", 0, episode.seed, episode.task)

    async def respond(seen: Outcome) -> Action:
        return plausible_action(task, [seen], rng)

    return respond


@dataclass(frozen=True)
class _RolePool:
    whole: EnvSetup
    role: str
    others: Mapping[str, Player]

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[EnvHandle]:
        async with self.whole.pool.acquire() as handle:
            yield _RoleHandle(self, handle)

    def close(self) -> None:
        """The whole game's setup closes the pool that its roles share."""


class _RoleHandle:
    def __init__(self, pool: _RolePool, handle: EnvHandle) -> None:
        assert pool.whole.players is not None
        self._setup, self._role, self._others = pool.whole, pool.role, pool.others
        self._game = RunningGame(pool.whole.players.roles, pool.whole.env, handle)

    async def call(self, method: str, argument: Any) -> Any:
        match method:
            case "reset":
                options = argument["options"]
                return await self._reset(
                    Task(options["split"], 0, argument["seed"], options["task"])
                )
            case "step":
                return await self._to_own_turn(await self._game.step(argument))
            case "on_cut":
                owed = await self._game.settle(Ending(argument))
                return owed and (owed.by_role[self._role].reward, owed.by_role[self._role].info)
            case "demonstrate":
                return await self._game.demonstrate(**argument)
            case "close":
                await self._game.close()
        return None  # `reset` builds the game, and a game gives no snapshot since it never branches

    async def _reset(self, task: Task) -> tuple[object, Mapping[str, Any]]:
        for attempt in count(1):
            episode = new_episode(self._setup.env, task, attempt, step=0)
            self._responders = {
                role: player(replace(episode, seed=derive_seed(task.seed, role)), self._game)
                for role, player in self._others.items()
            }
            observation, _, *is_over, info = await self._to_own_turn(await self._game.reset(task))
            if not any(is_over):
                break
            if attempt == _ATTEMPTS:
                problem = f"The other roles' made-up moves end the game before {self._role} has a "
                raise NoTurnError(Ending.ENV_ERROR, f"{problem}turn. Add a `demonstrate` method")
            await self._game.close()
        return observation, info

    async def _to_own_turn(self, seen: Outcome) -> tuple[object, float, bool, bool, Any]:
        shares = [seen.by_role[self._role]]
        for _ in range(self._setup.recipe.rollout.max_turns * len(self._others)):
            if seen.role is None or seen.role == self._role or seen.truncated:
                break
            seen = await self._game.step(await self._responders[seen.role](seen.by_role[seen.role]))
            shares.append(seen.by_role[self._role])
        is_cut = seen.truncated or seen.role not in (None, self._role)
        success = next((own.success for own in shares[::-1] if own.success is not None), None)
        info = {**shares[-1].info, "success": success}
        return seen.observation, sum(own.reward for own in shares), seen.terminated, is_cut, info
