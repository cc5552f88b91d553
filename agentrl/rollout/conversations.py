"""The model's side of an episode: in tokens, or in messages with an endpoint."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from agentrl.config.playing import RolloutConfig
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.engines.protocol import Completion
from agentrl.env.outcomes import as_action, valid_unicode
from agentrl.env.running import RunningEnv
from agentrl.episode import Action, Ending, Episode, EpisodeError, Message, ToolCall
from agentrl.rollout.agent import Agent
from agentrl.rollout.chat_format import ChatFormat
from agentrl.rollout.policies import Policy, TurnRequest
from agentrl.rollout.reply_format import THINK_TAGS, Reply, strip_reasoning
from agentrl.rollout.transcript import Context, Transcript, through_stop_string

_PAST_THE_WINDOW = re.compile(r"context.(length|size|window)", re.IGNORECASE)


class Move(NamedTuple):
    context: Context
    completion: Completion
    reply: Reply
    action: Action
    room: int | None = None


class ContextFullError(Exception):
    pass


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
        super().__init__(setup.chat, agent.keep_reasoning, tools=agent.tools)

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
        return Move(context, completion, reply, action, self.room(context))

    def room(self, context: Context) -> int:
        return min(self.setup.limits.max_turn_tokens, self._window - len(context.ids))

    @property
    def _window(self) -> int:
        return self.setup.limits.max_context or self.setup.max_context


class EndpointConversation:
    """For evaluation only: its turns have no ids."""

    def __init__(
        self,
        endpoint: Endpoint,
        limits: RolloutConfig,
        episode: Episode,
        agent: Agent,
        env: RunningEnv | None,
    ) -> None:
        self.messages: list[Message] = []
        self._endpoint, self._limits, self._agent = endpoint, limits, agent

    def rewrite(self, messages: Sequence[Message]) -> None:
        self.messages = list(messages)

    async def next_move(self, seed: int) -> Move:
        try:
            sent = list(map(_as_sent, self.messages))
            choice = await self._endpoint.chat(sent, **self._request_fields(seed))
        except EndpointError as error:
            if _PAST_THE_WINDOW.search(str(error)):
                raise ContextFullError(str(error)) from error
            raise EpisodeError(Ending.ENGINE_ERROR, str(error)) from error
        text = valid_unicode(choice["message"].get("content") or "")
        if calls := choice["message"].get("tool_calls"):
            # The server parsed them; so must the agent.
            text = valid_unicode(self._agent.spell(Action(text, map(_tool_call, calls))))
        # Cut here, since servers leave the stop string out of the text.
        text = through_stop_string(text, (*self._limits.stop, *self._agent.stop))
        reasoning = choice["message"].get("reasoning_content") or choice["message"].get("reasoning")
        reply = Reply(valid_unicode(THINK_TAGS.render(text, reasoning)), strip_reasoning(text))
        cut = choice.get("finish_reason") == "length"
        action = action_for(self._agent, reply, choice["usage"].get("completion_tokens", 0), cut)
        message = Message("assistant", text if self._agent.keep_reasoning else reply.answer)
        if self._agent.tools and action.tool_calls:
            message = Message("assistant", str(action), tool_calls=action.tool_calls)
        self.messages.append(message)
        return Move(
            Context([], 0), Completion([], [], "length" if cut else "stop", []), reply, action
        )

    def _request_fields(self, seed: int) -> dict[str, Any]:
        # OpenAI's own API refuses these three, so they are sent only when they are in use.
        extras = {"top_k", "min_p", "repetition_penalty"}
        return {
            "max_tokens": self._limits.max_turn_tokens,
            "seed": seed % 2**31,
            **self._limits.model_dump(include={"temperature", "top_p"}),
            **self._limits.model_dump(include=extras, exclude_defaults=True),
            **({"tools": self._agent.tools} if self._agent.tools else {}),
        }


def _as_sent(message: Message) -> dict[str, Any]:
    calls = list(map(sent_call, message.tool_calls)) or None
    return {k: v for k, v in (vars(message) | {"tool_calls": calls}).items() if v is not None}


def sent_call(call: ToolCall) -> dict[str, Any]:
    """In OpenAI's form."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def action_for(agent: Agent, reply: Reply, tokens: int, cut_off: bool = False) -> Action:
    action = as_action(agent.act(reply))
    action.reply, action.reply_tokens, action.cut_off = reply.text, tokens, cut_off
    return action


def _tool_call(sent: dict[str, Any]) -> ToolCall:
    arguments = sent["function"]["arguments"]
    with suppress(ValueError, TypeError):  # left as it is, for the agent to refuse
        arguments = json.loads(arguments)
    return ToolCall("", sent["function"]["name"], arguments)
