"""The AgentLoop: each episode is a coroutine of its own, and waits for no other."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Protocol

from agentrl.config.playing import EnvConfig, RolloutConfig
from agentrl.env.infos import kept_info
from agentrl.env.outcomes import ImagesError, Outcome, as_message
from agentrl.env.pools import EnvHandle, EnvPool
from agentrl.env.running import RunningEnv
from agentrl.env.tasks import Task
from agentrl.env.worker_main import raised
from agentrl.episode import Ending, Episode, EpisodeError, Observation, Turn
from agentrl.errors import InputError
from agentrl.rollout.agent import AgentFactory, result_of
from agentrl.rollout.asking import Asker
from agentrl.rollout.conversations import Move, OpenConversation
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.judging.judge import Judge
from agentrl.seeds import derive_seed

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
            await self._play_in(self.run_env(self.env_config, handle), episode, task)
        self.on_episode()
        return episode

    async def _play_in(self, env: RunningEnv, episode: Episode, task: Task) -> None:
        try:
            episode.ending = await self._play_turns(episode, env, await env.reset(task))
            if episode.ending in (Ending.MAX_TURNS, Ending.CONTEXT_FULL) or env.is_out_of_steps:
                _settle(episode, await env.settle(episode.ending))
            if self.judge is not None:
                await self.judge.add_reward(episode)
        except EpisodeError as error:
            if isinstance(error.__cause__, ImagesError):
                raise InputError(str(error)) from error
            fail(episode, error.ending, str(error))
        except InputError as error:
            fail(episode, Ending.AGENT_ERROR, str(error))
        except Exception as error:  # what is left is the agent, and the messages it made
            fail(episode, Ending.AGENT_ERROR, f"The agent {raised(error)}")
        finally:
            try:
                await env.close()
            except EpisodeError as error:  # the episode is over, and none the worse for it
                _log.warning("%s", error)

    async def _play_turns(self, episode: Episode, env: RunningEnv, seen: Outcome) -> Ending:
        agent = self.make_agent()
        _note(episode, seen)
        episode.tools = list(seen.info.get("tools") or ())
        episode.info = kept_info(seen.info)
        shown = {name: value for name, value in seen.info.items() if name != "gold_reply"}

        def next_seed() -> int:
            return turn_seed(episode, len(episode.turns))

        def add_aside(move: Move, question: Observation) -> None:
            # A state of its own, so that no estimator compares it with an action.
            place = len(list(takewhile(lambda turn: turn.aside, reversed(episode.turns))))
            state = None if seen.state is None else f"aside {place} in {seen.state}"
            add_turn(episode.turns, move, question, state).aside = True

        opened = partial(self.open_conversation, episode, agent, env)
        asker = Asker(agent, opened, next_seed, add_aside)
        for number in range(self.limits.max_turns):
            try:
                with asker.allowed():
                    if number:
                        messages = await result_of(agent.observe(seen.observation, seen.info))
                    else:
                        messages = await result_of(
                            agent.start(seen.observation, shown, episode.task)
                        )
                        conversation = asker.conversation()
                    conversation.messages += map(as_message, messages)
                    rewritten = await result_of(agent.rewrite(tuple(conversation.messages)))
                if rewritten is not None:
                    conversation.rewrite(rewritten)
                move = await conversation.next_move(next_seed())
            except ContextFullError as full:
                if number:
                    return Ending.CONTEXT_FULL
                raise EpisodeError(Ending.PROMPT_TOO_LONG, f"The first prompt: {full}") from full
            turn = add_turn(episode.turns, move, seen.observation, seen.state)
            episode.final_observation = None

            seen = await env.step(turn.action)
            turn.add_reward(seen.reward, seen.rewards)
            turn.env_reward, turn.info = seen.reward, kept_info(seen.info)
            _note(episode, seen)
            if seen.terminated or seen.truncated:
                return Ending.TERMINATED if seen.terminated else Ending.TRUNCATED
        return Ending.MAX_TURNS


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


def fail(episode: Episode, ending: Ending, message: str) -> None:
    episode.ending, episode.error = ending, str(EpisodeError(ending, message))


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


def _settle(episode: Episode, owed: Outcome | None) -> None:
    episode.unsettled = owed is None
    if owed is not None:
        episode.turns[-1].add_reward(owed.reward, owed.rewards)
        _note(episode, replace(owed, observation=episode.final_observation or ""))


def _note(episode: Episode, outcome: Outcome) -> None:
    episode.final_observation = outcome.observation
    episode.metrics |= outcome.metrics
    if outcome.success is not None:
        episode.success = outcome.success
