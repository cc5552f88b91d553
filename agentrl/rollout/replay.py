"""Playing a saved episode again up to some turn, and on from there with a model."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from agentrl.config.playing import EnvConfig
from agentrl.engines.protocol import Completion
from agentrl.env.outcomes import Outcome
from agentrl.env.pools import EnvPool
from agentrl.env.running import RunningEnv
from agentrl.env.tasks.source import Task
from agentrl.episode import Action, Ending, Episode, EpisodeError, Message
from agentrl.errors import InputError
from agentrl.rollout.agent import Agent
from agentrl.rollout.conversations import (
    Conversation,
    Move,
    OpenConversation,
    TokenConversation,
)
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.seeds import derive_seed

_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxstring = _BRIEFLY.maxother = 200


def task_of(episode: Episode) -> Task:
    return Task(
        episode.split, episode.group, episode.seed, episode.task, episode.source, episode.member
    )


async def check_replay(config: EnvConfig, pool: EnvPool | None, episode: Episode) -> None:
    """Refuse an environment that answers the saved actions differently. No model is needed."""
    if pool is None:
        raise InputError(f"{config.id} is a function, and cannot be replayed to a turn.")
    if episode.role is not None:
        raise InputError(f"{config.id} has several roles, and cannot be replayed to a turn.")
    try:
        async with pool.acquire() as handle, RunningEnv(config, handle) as env:
            difference = await _first_difference(env, episode)
    except EpisodeError as error:
        difference = str(error)
    if difference is not None:
        raise InputError(
            f"{episode.env_id} does not replay deterministically, so it has no ground truth. "
            f"In {_place(episode)}, {difference}\nAll its randomness must come from reset's seed, "
            "and its code and options must be those that the run had."
        )


async def _first_difference(env: RunningEnv, episode: Episode) -> str | None:
    is_forfeited = episode.ending is Ending.FORFEITED  # so its last step may have raised
    turns = episode.acted_turns[: -1 if is_forfeited else None]
    actions = (turn.action for turn in turns)

    async def saved_action() -> Action | None:
        return next(actions, None)

    outcomes = [seen async for seen in env.outcomes(task_of(episode), saved_action)]
    was_over = episode.ending in (Ending.TERMINATED, Ending.TRUNCATED)
    for number, (turn, (before, after)) in enumerate(
        zip(turns, pairwise(outcomes), strict=False), 1
    ):
        paid = after.reward if turn.env_reward is None else turn.env_reward
        if difference := differs(
            f"before turn {number}",
            observation=(turn.observation, before.observation),
            state=(turn.state, before.state),
        ) or differs(
            f"after turn {number}",
            reward=(paid, paid if abs(paid - after.reward) < 1e-6 else after.reward),
            game=("over" if was_over and turn is turns[-1] else "going on", progress(after)),
        ):
            return difference
    if is_forfeited:
        return None
    return differs("at the end", observation=(episode.final_observation, outcomes[-1].observation))


def progress(seen: Outcome) -> str:
    return "over" if seen.terminated or seen.truncated else "going on"


def differs(when: str, **pairs: tuple[object, object]) -> str | None:
    for name, (saved, now) in pairs.items():
        if saved != now:
            return f"the {name} {when} was {_BRIEFLY.repr(saved)}, and is {_BRIEFLY.repr(now)} now."
    return None


def _place(episode: Episode) -> str:
    return f"step {episode.step}, group {episode.group}, episode {episode.index}"


@dataclass
class Replay:
    """Opens conversations that repeat the first `turns` saved replies; then a model plays."""

    saved: Episode
    turns: int
    model: OpenConversation
    strayed_at: list[int] = field(default_factory=list)

    def __call__(self, episode: Episode, agent: Agent, env: RunningEnv | None) -> Conversation:
        conversation = self.model(episode, agent, env)
        assert isinstance(conversation, TokenConversation)
        return _Replayed(self, conversation)

    def check(self) -> None:
        if self.strayed_at:
            raise InputError(
                f"In {_place(self.saved)}, turn {self.strayed_at[0] + 1} does not replay with the "
                "context that it was sampled in, so it has no ground truth. The environment and "
                "the agent must be deterministic, and the tokenizer and template the run's."
            )


class _Replayed:
    def __init__(self, replay: Replay, inner: TokenConversation) -> None:
        self._replay, self._inner = replay, inner
        self._number = -1

    @property
    def messages(self) -> list[Message]:
        return self._inner.messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self._inner.messages = messages

    def rewrite(self, messages: Sequence[Message]) -> None:
        self._inner.rewrite(messages)

    async def next_move(self, seed: int, *, aside: bool = False) -> Move:
        if aside and self._inner.room(self._inner.context()) < 1:
            raise ContextFullError("the question fills rollout.max_context")  # and left no turn
        self._number += 1
        saved, number, turns = self._replay.saved, self._number, self._replay.turns
        if number < min(turns + 1, len(saved.turns)):
            context, turn = self._inner.context(), saved.turns[number]
            if context.ids != turn.context_ids:
                self._replay.strayed_at.append(number)
                raise EpisodeError(Ending.AGENT_ERROR, "The context is not the saved one.")
        if number >= turns:
            # The loop's seeds are the saved group's, and would repeat its very episodes.
            seed = derive_seed(seed, "branch", saved.index, turns)
            return await self._inner.next_move(seed, aside=aside)
        sampled = turn.sampled_ids, turn.logprobs, turn.finish_reason, turn.versions
        completion = Completion(*sampled, turn.drawn_logprobs, turn.routing)
        return await self._inner.move(context, completion, aside)
