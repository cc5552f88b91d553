"""The model's side of an episode, in tokens."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from agentrl.config.playing import RolloutConfig
from agentrl.engines.protocol import Completion
from agentrl.env.outcomes import as_action
from agentrl.env.running import RunningEnv
from agentrl.episode import Action, Episode, Message, ToolCall
from agentrl.rollout.agent import Agent
from agentrl.rollout.chat_format import ChatFormat
from agentrl.rollout.encoder import ContextFullError
from agentrl.rollout.policies import Policy, TurnRequest
from agentrl.rollout.reply_format import Reply
from agentrl.rollout.transcript import Context, Transcript


class Move(NamedTuple):
    context: Context
    completion: Completion
    reply: Reply
    action: Action
    room: int | None = None


class Conversation(Protocol):
    messages: list[Message]

    def rewrite(self, messages: Sequence[Message]) -> None: ...

    async def next_move(self, seed: int) -> Move:
        """Raises ContextFullError if there is no room for a reply."""


OpenConversation = Callable[[Episode, Agent, RunningEnv | None], Conversation]
Model = Callable[[RolloutConfig], OpenConversation]
"""Gives the conversations that keep to these limits."""


@dataclass(frozen=True)
class TokenSetup:
    chat: ChatFormat
    policy: Policy
    limits: RolloutConfig
    max_context: int


class TokenConversation(Transcript):
    def __init__(
        self, setup: TokenSetup, episode: Episode, agent: Agent, env: RunningEnv | None
    ) -> None:
        self.setup = setup
        self._group = episode.split, episode.group
        self._agent, self._env = agent, env
        agent.adopt(setup.chat.call_format)
        super().__init__(setup.chat, agent.keep_reasoning, tools=agent.tools)
        self._stop_strings = (*setup.limits.stop, *agent.stop)  # a replayed reply has them too

    async def next_move(
        self, seed: int, max_tokens: int | None = None, stop: Sequence[str] = (), **asked: float
    ) -> Move:
        """`max_tokens` and `stop` narrow the recipe's limits. For `asked`, see TurnRequest."""
        context, limits = self.context(), self.setup.limits
        if (room := self.room(context)) < 1:
            raise ContextFullError(
                f"{len(context.ids)} tokens fill rollout.max_context ({self._window})"
            )
        self._stop_strings = stop = (*limits.stop, *self._agent.stop, *stop)
        most = min(room, max_tokens or room)
        turn = TurnRequest(
            context.ids, most, seed, stop, self._env, self._agent, self._group, asked
        )
        return self.move(context, await self.setup.policy.reply(turn))

    def move(self, context: Context, completion: Completion) -> Move:
        """Add a reply to the chat."""
        reply, cut_off = self.add_reply(context, completion.ids), completion.finish_reason != "stop"
        action = action_for(self._agent, reply, len(completion.ids), cut_off)
        action.reply_ids = list(completion.ids)
        return Move(context, completion, reply, action, self.room(context))

    def room(self, context: Context) -> int:
        return min(self.setup.limits.max_turn_tokens, self._window - len(context.ids))

    @property
    def _window(self) -> int:
        return self.setup.limits.max_context or self.setup.max_context


def sent_call(call: ToolCall) -> dict[str, Any]:
    """In OpenAI's form."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def action_for(agent: Agent, reply: Reply, tokens: int, cut_off: bool = False) -> Action:
    action = as_action(agent.act(reply))
    action.reply, action.reply_tokens, action.cut_off = reply.text, tokens, cut_off
    return action
