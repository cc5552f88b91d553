"""The AgentLoop: each episode is a coroutine of its own, and waits for no other."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Protocol

from agentrl.config.playing import EnvConfig, RolloutConfig
from agentrl.env.infos import kept_info
from agentrl.env.outcomes import ImagesError, Outcome, as_message
from agentrl.env.pools import EnvHandle, EnvPool
from agentrl.env.running import RunningEnv
from agentrl.env.tasks.source import Task
from agentrl.episode import Ending, Episode, EpisodeError, Message, Observation, Turn
from agentrl.errors import InputError
from agentrl.rollout.agent import Agent, AgentFactory, result_of
from agentrl.rollout.asking import Asker
from agentrl.rollout.conversations import Conversation, Move, OpenConversation
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.judging.judge import Judge
from agentrl.seeds import derive_seed
from agentrl.tracebacks import raised

_log = logging.getLogger(__name__)


class Loop(Protocol):
    """Whatever plays episodes."""

    async def play(self, task: Task, index: int, step: int) -> Episode:
        """Never raises for a failure: the episode's ending and error say what happened."""


@dataclass(frozen=True)
class AgentLoop:
    env_config: EnvConfig
    pool: EnvPool
    make_agent: AgentFactory
    open_conversation: OpenConversation
    limits: RolloutConfig
    judge: Judge | None = None
    on_episode: Callable[[], None] = lambda: None
    run_env: Callable[[EnvConfig, EnvHandle], RunningEnv] = RunningEnv

    async def play(self, task: Task, index: int, step: int) -> Episode:
        episode = new_episode(self.env_config, task, index, step)
        async with self.pool.acquire() as handle:
            env = self.run_env(self.env_config, handle)
            async with failing_and_closing(env, [episode]):
                episode.ending = await self._play_turns(episode, env, await env.reset(task))
                if is_cut(episode.ending, env):
                    settle(episode, await env.settle(episode.ending))
                if self.judge is not None:
                    await self.judge.add_reward(episode)
        self.on_episode()
        return episode

    async def _play_turns(self, episode: Episode, env: RunningEnv, seen: Outcome) -> Ending:
        side = Side(episode, self.make_agent(), self.open_conversation, env)
        note(episode, seen)
        for _ in range(self.limits.max_turns):
            try:
                turn = await side.reply(seen)
            except ContextFullError:
                return Ending.CONTEXT_FULL
            seen = await env.step(turn.action)
            turn.add_reward(seen.reward, seen.rewards)
            turn.env_reward, turn.info = seen.reward, kept_info(seen.info)
            note(episode, seen)
            if seen.terminated or seen.truncated:
                return Ending.TERMINATED if seen.terminated else Ending.TRUNCATED
        return Ending.MAX_TURNS


class Side:
    """An agent and its conversation, which add the turns to one episode."""

    def __init__(
        self, episode: Episode, agent: Agent, open_conversation: OpenConversation, env: RunningEnv
    ) -> None:
        self._episode, self._agent = episode, agent
        opened = partial(open_conversation, episode, agent, env)
        self._asker = Asker(agent, opened, self._next_seed, self._add_aside)
        self._conversation: Conversation | None = None
        self._state: str | None = None

    async def reply(self, seen: Outcome) -> Turn:
        """Raises ContextFullError if the chat has grown too long for another."""
        episode, agent, is_first = self._episode, self._agent, self._conversation is None
        self._state = seen.state
        try:
            with self._asker.allowed():
                if self._conversation is None:
                    messages = await self._start(seen)
                    self._conversation = self._asker.conversation()
                else:
                    messages = await result_of(agent.observe(seen.observation, seen.info))
                self._conversation.messages += map(as_message, messages)
                rewritten = await result_of(agent.rewrite(tuple(self._conversation.messages)))
            if rewritten is not None:
                self._conversation.rewrite(rewritten)
            move = await self._conversation.next_move(self._next_seed())
        except ContextFullError as full:
            if is_first:
                raise EpisodeError(Ending.PROMPT_TOO_LONG, f"The first prompt: {full}") from full
            raise
        episode.final_observation = None
        return add_turn(episode.turns, move, seen.observation, seen.state)

    async def _start(self, seen: Outcome) -> Sequence[Message]:
        self._episode.tools = list(seen.info.get("tools") or ())
        self._episode.info = kept_info(seen.info)
        shown = {name: value for name, value in seen.info.items() if name != "gold_reply"}
        return await result_of(self._agent.start(seen.observation, shown, self._episode.task))

    def _next_seed(self) -> int:
        return turn_seed(self._episode, len(self._episode.turns))

    def _add_aside(self, move: Move, question: Observation) -> None:
        # A state of its own, so that no estimator compares it with an action.
        turns = self._episode.turns
        place = len(list(takewhile(lambda turn: turn.aside, reversed(turns))))
        state = None if self._state is None else f"aside {place} in {self._state}"
        add_turn(turns, move, question, state).aside = True


@asynccontextmanager
async def failing_and_closing(env: RunningEnv, episodes: Iterable[Episode]) -> AsyncIterator[None]:
    """What goes wrong inside fails these episodes, and no other."""
    failure: EpisodeError | None = None
    try:
        yield
    except EpisodeError as error:
        if isinstance(error.__cause__, ImagesError):
            raise InputError(str(error)) from error
        failure = error
    except InputError as error:
        failure = EpisodeError(Ending.AGENT_ERROR, str(error))
    except Exception as error:  # what is left is the agent, and the messages it made
        failure = EpisodeError(Ending.AGENT_ERROR, f"The agent {raised(error)}")
    finally:
        try:
            await env.close()
        except EpisodeError as error:  # the episode is over, and none the worse for it
            _log.warning("%s", error)
    if failure is not None:
        for episode in episodes:
            fail(episode, failure.ending, str(failure), failure.provoked)


def is_cut(ending: Ending, env: RunningEnv) -> bool:
    """By a limit that the environment cannot know of."""
    return ending in (Ending.MAX_TURNS, Ending.CONTEXT_FULL) or env.is_out_of_steps


def new_episode(env: EnvConfig, task: Task, index: int, step: int) -> Episode:
    return Episode(
        env_id=env.id,
        env_options=env.storable_options,
        member=task.member,
        task=task.row,
        source=task.source,
        seed=task.seed,
        split=task.split,
        step=step,
        group=task.number,
        index=index,
    )


def fail(episode: Episode, ending: Ending, message: str, provoked: bool = False) -> None:
    episode.ending, episode.error = ending, str(EpisodeError(ending, message))
    episode.provoked |= provoked


def turn_seed(episode: Episode, number: int) -> int:
    return derive_seed(episode.seed, episode.split, episode.group, episode.index, number)


def add_turn(
    turns: list[Turn], move: Move, observation: Observation, state: str | None = None
) -> Turn:
    context, completion = move.context, move.completion
    turn = Turn(
        observation=observation,
        state=state,
        kept=context.kept,
        added_ids=context.ids[context.kept :],
        sampled_ids=completion.ids,
        logprobs=completion.logprobs,
        versions=completion.versions,
        finish_reason=completion.finish_reason,
        reply=move.reply.text,
        answer=move.reply.answer,
        action=move.action,
        previous=turns[-1] if turns else None,
        drawn_logprobs=completion.drawn_logprobs,
        room=move.room,
    )
    if completion.routing is not None:  # a copy, or each turn would keep its whole context's
        turn.routing = completion.routing[-len(turn.new_inputs) :].copy()
    turns.append(turn)
    return turn


def settle(episode: Episode, owed: Outcome | None) -> None:
    episode.unsettled = owed is None
    if owed is not None:
        episode.turns[-1].add_reward(owed.reward, owed.rewards)
        note(episode, replace(owed, observation=episode.final_observation or ""))


def note(episode: Episode, outcome: Outcome) -> None:
    episode.final_observation = outcome.observation
    episode.metrics |= outcome.metrics
    if outcome.success is not None:
        episode.success = outcome.success
