"""Fixed players: who takes a role that the policy does not. Their replies are never trained."""

from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

import numpy as np

from agentrl.env.outcomes import ContractError, Outcome, teachers_action
from agentrl.env.running import RunningEnv
from agentrl.episode import Action, Ending, Episode, EpisodeError, Message
from agentrl.rollout.agent import AgentFactory
from agentrl.rollout.conversations import OpenConversation
from agentrl.rollout.loop import Side, turn_seed
from agentrl.tracebacks import raised
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import DeadlineError, run_within

Respond = Callable[[Outcome], Awaitable[Action]]
Player = Callable[[Episode, RunningEnv], Respond]
"""Starts on one role of one game. The episode gives the task and the seeds, and is thrown away."""


def model_player(make_agent: AgentFactory, open_conversation: OpenConversation) -> Player:
    def start(episode: Episode, env: RunningEnv) -> Respond:
        side = Side(episode, make_agent(), open_conversation, env)

        async def respond(seen: Outcome) -> Action:
            action = (await side.reply(seen)).action
            if action.cut_off:  # half a move would be a foul, and the policy would be paid for it
                problem = "Its reply was cut off. Raise its max_turn_tokens."
                raise EpisodeError(Ending.PLAYER_ERROR, problem)
            return action

        return respond

    return start


def teacher_player(skill: float) -> Player:
    def start(episode: Episode, env: RunningEnv) -> Respond:
        turns = count()
        return lambda seen: env.demonstrate(skill, turn_seed(episode, next(turns)))

    return start


def function_player(function: Callable[..., Any], timeout: float) -> Player:
    def start(episode: Episode, env: RunningEnv) -> Respond:
        messages, rng = list[Message](), np.random.default_rng(turn_seed(episode, 0))

        async def respond(seen: Outcome) -> Action:
            said = seen.observation
            messages.extend([Message("user", said)] if isinstance(said, str) else said)
            try:
                reply = await run_within(timeout, lambda: function([*messages], seen.info, rng))
                action = teachers_action(reply)
            except (DeadlineError, Overdue):
                problem = f"Its function took over env.timeout ({timeout:g} s)"
            except ContractError as error:
                problem = f"Its function: {error}"
            except (Exception, SystemExit) as error:
                problem = f"Its function {raised(error)}"
            else:
                messages.append(Message("assistant", str(action), tool_calls=action.tool_calls))
                return action
            raise EpisodeError(Ending.PLAYER_ERROR, problem)

        return respond

    return start
