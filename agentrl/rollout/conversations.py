"""The model's side of an episode, in tokens."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from agentrl.config.playing import AgentConfig, RolloutConfig
from agentrl.engines.protocol import Completion
from agentrl.env.outcomes import as_action
from agentrl.env.running import RunningEnv
from agentrl.episode import Action, Episode, Message, ToolCall
from agentrl.rollout.agent import Agent, result_of
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.formats.reply_format import Reply
from agentrl.rollout.policies import Policy, TurnRequest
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

    async def next_move(self, seed: int, *, aside: bool = False) -> Move:
        """Raises ContextFullError if there is no room for a reply. No agent acts on an `aside`."""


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
        self,
        seed: int,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        *,
        aside: bool = False,
        **asked: float,
    ) -> Move:
        """`max_tokens` and `stop` narrow the recipe's limits. For `asked`, see TurnRequest."""
        context, limits = self.context(), self.setup.limits
        if (room := self.room(context)) < 1:
            raise ContextFullError(
                f"{len(context.ids)} tokens fill rollout.max_context ({self._window})"
            )
        self._stop_strings = stop = (*limits.stop, *self._agent.stop, *stop)
        most = min(room, max_tokens or room)
        env = None if aside else self._env
        turn = TurnRequest(context.ids, most, seed, stop, env, self._agent, self._group, asked)
        return await self.move(context, await self.setup.policy.reply(turn), aside)

    async def move(self, context: Context, completion: Completion, aside: bool) -> Move:
        """Add a reply to the chat."""
        reply, cut_off = self.add_reply(context, completion.ids), completion.finish_reason != "stop"
        action = await action_for(self._agent, reply, len(completion.ids), cut_off, aside)
        action.reply_ids = list(completion.ids)
        return Move(context, completion, reply, action, self.room(context))

    def room(self, context: Context) -> int:
        return min(self.setup.limits.max_turn_tokens, self._window - len(context.ids))

    @property
    def _window(self) -> int:
        return self.setup.limits.max_context or self.setup.max_context


def check_agent(agent: Agent, config: AgentConfig, chat: ChatFormat) -> None:
    """One that cannot work with the chat template would otherwise fail every episode."""
    agent.adopt(chat.call_format)
    if config.id == "tool_calling":
        chat.template.require_tools()


def sent_call(call: ToolCall) -> dict[str, Any]:
    """In OpenAI's form."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


async def action_for(agent: Agent, reply: Reply, tokens: int, cut_off: bool, aside: bool) -> Action:
    acted = Action(reply.answer) if aside else await result_of(agent.act(reply))
    return with_its_reply(acted, reply, tokens, cut_off)


def with_its_reply(acted: Action, reply: Reply, tokens: int, cut_off: bool = False) -> Action:
    action = as_action(acted)
    action.reply, action.reply_tokens, action.cut_off = reply.text, tokens, cut_off
    return action
