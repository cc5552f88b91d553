"""Games: several roles take turns in one environment, and each of the policy's is an episode."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from agentrl.env.infos import kept_info
from agentrl.env.outcomes import Outcome
from agentrl.env.roles import RunningGame
from agentrl.env.tasks.source import Task
from agentrl.episode import Action, Ending, Episode, EpisodeError, Group, Split
from agentrl.errors import InputError
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.groups import PlayEpisode, PlayGroup, all_of
from agentrl.rollout.loop import (
    AgentLoop,
    Side,
    failing_and_closing,
    is_cut,
    new_episode,
    note,
    settle,
)
from agentrl.rollout.players import Player, Respond
from agentrl.seeds import derive_seed

_ATTEMPTS = 8

FixedPlayers = Mapping[str, Player]
"""The fixed players of one game, by role. The policy plays the other roles."""


@dataclass(frozen=True)
class Players:
    """Who plays an environment's roles."""

    roles: Sequence[str]
    fixed: FixedPlayers
    opponents: Mapping[Split, Player | None]

    @property
    def policy_roles(self) -> list[str]:
        return [role for role in self.roles if role not in self.fixed]

    def matchups(self, split: Split) -> list[FixedPlayers]:
        """The games in which the policy has each of its roles once."""
        if (opponent := self.opponents[split]) is None:
            return [self.fixed]
        own = self.policy_roles
        return [{**self.fixed, **{r: opponent for r in own if r != role}} for role in own]


def in_games(size: int, loop: AgentLoop, players: Players) -> PlayGroup:
    """Groups with `size` episodes for each of the policy's roles."""

    async def play_group(task: Task, play: PlayEpisode) -> Group:
        async def play_round(index: int) -> Group:
            games = (
                partial(play_game, loop, players, each) for each in players.matchups(task.split)
            )
            played = await all_of(asyncio.create_task(play(index, game)) for game in games)
            loop.on_episode()
            return [episode for game in played for episode in game]

        rounds = await all_of(asyncio.create_task(play_round(index)) for index in range(size))
        return [episode for each in rounds for episode in each]

    return play_group


async def play_game(
    loop: AgentLoop, players: Players, fixed: FixedPlayers, task: Task, index: int, step: int
) -> Group:
    """Never raises for a failure, which fails all of its episodes."""
    # A game that fixed players end among themselves says nothing about the policy.
    restarts = 0
    while not (episodes := await _attempt(loop, players, fixed, task, index, step, restarts)):
        restarts += 1
    for episode in episodes if restarts else ():
        episode.info["restarts"] = restarts
    return episodes


async def _attempt(
    loop: AgentLoop,
    players: Players,
    fixed: FixedPlayers,
    task: Task,
    index: int,
    step: int,
    restarts: int,
) -> Group:
    """Empty if the policy had no turn, and the game should start again."""
    places = enumerate(players.policy_roles, start=index * len(players.policy_roles))
    episodes = {
        role: replace(new_episode(loop.env_config, task, place, step), role=role)
        for place, role in places
        if role not in fixed
    }
    kept = list(episodes.values())
    async with loop.pool.acquire() as handle:
        env = RunningGame(players.roles, loop.env_config, handle)
        async with failing_and_closing(env, kept):
            game = _Game(loop, env, episodes, fixed, restarts)
            ending = await game.play(await env.reset(task))
            # A role that never had a turn has done nothing that its reward could judge.
            if not (moved := [episode for episode in kept if episode.acted_turns]):
                if restarts + 1 < _ATTEMPTS:
                    return []
                problem = f"The game ended before the policy's turn {_ATTEMPTS} times in a row."
                raise EpisodeError(Ending.PLAYER_ERROR, problem)
            kept[:] = moved
            await game.finish(ending)
            if loop.judge is not None:
                for episode in kept:
                    with _blaming_only(episode):
                        await loop.judge.add_reward(episode)
    return kept


@contextmanager
def _blaming_only(episode: Episode | None) -> Iterator[None]:
    """An error fails every role of the game, but only one can have provoked it."""
    try:
        yield
    except EpisodeError as error:
        if episode is not None:
            episode.provoked = error.provoked
        error.provoked = False
        raise


class _Game:
    def __init__(
        self,
        loop: AgentLoop,
        env: RunningGame,
        episodes: dict[str, Episode],
        fixed: FixedPlayers,
        restarts: int,
    ) -> None:
        self._loop, self._env, self._episodes, self._fixed = loop, env, episodes, fixed
        self._restarts = restarts
        self._responders: dict[str, Respond] = {}
        self._sides = {
            role: Side(episode, loop.make_agent(), loop.open_conversation, env)
            for role, episode in episodes.items()
        }
        self._unpaid = {role: list[Outcome]() for role in episodes}

    async def play(self, seen: Outcome) -> Ending:
        replies = Counter[str]()
        while True:
            self._share(seen)
            if seen.role is None or seen.truncated:
                return Ending.TERMINATED if seen.terminated else Ending.TRUNCATED
            if replies[role := seen.role] == self._loop.limits.max_turns:
                return Ending.MAX_TURNS
            replies[role] += 1
            if role in self._fixed:
                action = await self._fixed_move(role, seen.by_role[role])
            else:
                try:
                    action = (await self._sides[role].reply(seen.by_role[role])).action
                except ContextFullError:
                    return Ending.CONTEXT_FULL
            with _blaming_only(self._episodes.get(role)):
                seen = await self._env.step(action)

    async def finish(self, ending: Ending) -> None:
        was_cut = is_cut(ending, self._env)
        owed = await self._env.settle(ending) if was_cut else None
        for role, episode in self._episodes.items():
            episode.ending = ending
            if was_cut and episode.turns:
                settle(episode, owed and owed.by_role[role])

    def _share(self, seen: Outcome) -> None:
        """A reward goes to its role's last turn, whoever moved. With none yet, to its first."""
        for role, episode in self._episodes.items():
            own, is_shown = seen.by_role[role], seen.role in (role, None)
            note(episode, own)
            if not is_shown:
                episode.final_observation = None
            self._unpaid[role].append(own)
            if turn := next((turn for turn in reversed(episode.turns) if not turn.aside), None):
                for each in self._unpaid[role]:
                    turn.add_reward(each.reward, each.rewards)
                    turn.env_reward = (turn.env_reward or 0.0) + each.reward
                self._unpaid[role].clear()
                if is_shown:
                    turn.info = kept_info(own.info)

    async def _fixed_move(self, role: str, seen: Outcome) -> Action:
        try:
            if role not in self._responders:
                beside = next(iter(self._episodes.values()))
                seed = derive_seed(beside.seed + self._restarts, role)
                own = replace(beside, role=role, seed=seed, turns=[], metrics={})
                self._responders[role] = self._fixed[role](own, self._env)
            return await self._responders[role](seen)
        except (EpisodeError, ContextFullError, InputError) as error:
            # The policy can fill a player's context, even before that player's first turn.
            is_full = isinstance(error.__cause__ or error, ContextFullError)
            problem = f"The player of {role}: {error}"
            raise EpisodeError(Ending.PLAYER_ERROR, problem, provoked=is_full) from error
