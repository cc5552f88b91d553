"""The model's side of an episode in messages, with an endpoint. Its turns have no ids."""

import json
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from agentrl.config.playing import RolloutConfig
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.engines.protocol import Completion
from agentrl.env.running import RunningEnv
from agentrl.episode import Action, Ending, Episode, EpisodeError, Message, ToolCall
from agentrl.rollout.agent import Agent
from agentrl.rollout.conversations import Move, action_for, sent_call
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.formats.reply_format import THINK_TAGS, Reply, strip_reasoning
from agentrl.rollout.transcript import Context, through_stop_string
from agentrl.textfiles import valid_unicode

PAST_THE_WINDOW = re.compile(r"context.(length|size|window)|max_model_len", re.IGNORECASE)
_REASONING = ("reasoning_content", "reasoning", "reasoning_details")


class EndpointConversation:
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
        self._reasoning: dict[int, tuple[Message, dict[str, Any]]] = {}  # by the id() of the reply
        self._served_calls: dict[str, dict[str, Any]] = {}  # by the agent's id for the call

    def rewrite(self, messages: Sequence[Message]) -> None:
        self.messages = list(messages)

    async def next_move(self, seed: int, *, aside: bool = False) -> Move:
        choice = await self._ask(seed)
        served, cut = choice["message"], choice.get("finish_reason") == "length"
        text, calls = served.get("content") or "", served.get("tool_calls") or []
        if calls:  # the server parsed them; so must the agent
            text = valid_unicode(self._agent.spell(Action(text, map(self._tool_call, calls))))
        # Cut here, since servers leave the stop string out of the text.
        text = through_stop_string(text, (*self._limits.stop, *self._agent.stop))
        reasoning = served.get("reasoning_content") or served.get("reasoning")
        reply = Reply(valid_unicode(THINK_TAGS.render(text, reasoning)), strip_reasoning(text))
        tokens = choice["usage"].get("completion_tokens", 0)
        action = await action_for(self._agent, reply, tokens, cut, aside)
        message = Message("assistant", text if self._agent.keep_reasoning else reply.answer)
        if self._agent.tools and action.tool_calls:
            message = Message("assistant", str(action), tool_calls=action.tool_calls)
            self._served_calls |= zip((call.id for call in action.tool_calls), calls, strict=False)
        if self._agent.keep_reasoning:
            self._reasoning[id(message)] = message, {k: served.get(k) for k in _REASONING}
        self.messages.append(message)
        completion = Completion([], [], "length" if cut else "stop", [])
        return Move(Context([], 0), completion, reply, action)

    async def _ask(self, seed: int) -> dict[str, Any]:
        messages, fields = list(map(self._as_sent, self.messages)), self._request_fields(seed)
        # Where the reply's limit does not fit, the server gives it the room that is left.
        for limit in ({"max_tokens": self._limits.max_turn_tokens}, {}):
            try:
                choice = await self._endpoint.chat(messages, **fields, **limit)
            except EndpointError as error:
                if not PAST_THE_WINDOW.search(problem := str(error)):
                    raise EpisodeError(Ending.ENGINE_ERROR, problem) from error
                continue
            if choice.get("finish_reason") in ("content_filter", "error"):
                problem = f"The endpoint ended its reply with {choice['finish_reason']}"
                raise EpisodeError(Ending.ENGINE_ERROR, problem)
            return choice
        raise ContextFullError(problem)

    def _request_fields(self, seed: int) -> dict[str, Any]:
        # OpenAI's own API refuses these three, so they are sent only when they are in use.
        extras = {"top_k", "min_p", "repetition_penalty"}
        tools = [{"type": "function", "function": _renamed(t)} for t in self._functions()]
        return {
            "seed": seed % 2**31,
            **self._limits.model_dump(include={"temperature", "top_p"}),
            **self._limits.model_dump(include=extras, exclude_defaults=True),
            **({"tools": tools} if tools else {}),
        }

    def _functions(self) -> list[dict[str, Any]]:
        return [dict(tool.get("function", tool)) for tool in self._agent.tools]

    def _as_sent(self, message: Message) -> dict[str, Any]:
        """With what the server needs back: its reasoning, and its own ids and marks on calls."""

        def call_as_sent(call: ToolCall) -> dict[str, Any]:
            own = sent_call(call)
            return (
                own | self._served_calls.get(call.id, {}) | {"function": _renamed(own["function"])}
            )

        answered = self._served_calls.get(message.tool_call_id or "", {})
        fields = {
            "role": message.role,
            "content": message.content,
            "tool_call_id": answered.get("id", message.tool_call_id),
            "tool_calls": list(map(call_as_sent, message.tool_calls)) or None,
            **self._reasoning.get(id(message), (message, {}))[1],
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _tool_call(self, sent: dict[str, Any]) -> ToolCall:
        name = sent["function"]["name"]
        arguments: Any = sent["function"].get("arguments") or "{}"
        with suppress(ValueError, TypeError, RecursionError):  # left for the agent to refuse
            arguments = json.loads(arguments)
        own_names = {_renamed(each)["name"]: each.get("name") for each in self._functions()}
        return ToolCall("", own_names.get(name) or name, arguments)


def _renamed(function: dict[str, Any]) -> dict[str, Any]:
    """OpenAI allows fewer names than MCP does."""
    if not re.fullmatch(r"[\w-]{1,64}", name := str(function.get("name")), re.ASCII):
        plain = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:59]
        return function | {"name": f"{plain}_{zlib.crc32(name.encode()) % 2**16:04x}"}
    return function
