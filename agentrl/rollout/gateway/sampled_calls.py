"""Calls to the gateway that the policy answers."""

import copy
import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from agentrl.config.playing import EvalConfig, RolloutConfig
from agentrl.episode import Action, Episode
from agentrl.rollout.conversations import Move
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.gateway.calls import Calls
from agentrl.rollout.gateway.chats import Chats
from agentrl.rollout.gateway.wire import Answer, ChatRequest
from agentrl.rollout.loop import turn_seed
from agentrl.rollout.transcript import shared_length

_log = logging.getLogger(__name__)


class SampledCalls(Calls):
    def __init__(
        self, episode: Episode, chats: Chats, limits: RolloutConfig, evaluation: EvalConfig
    ) -> None:
        super().__init__(episode, limits)
        self._chats, self._evaluation = chats, evaluation

    async def _answer(self, request: ChatRequest, number: int) -> Answer:
        chat = self._chats.chat_for(request)
        asked = {}
        for name in ("temperature", "top_p"):
            if self._episode.split == "train":
                _warn_if_overruled(name, getattr(request, name), getattr(self._limits, name))
            elif getattr(request, name) is not None and getattr(self._evaluation, name) is None:
                asked[name] = getattr(request, name)
        most = request.max_tokens
        seed = turn_seed(self._episode, number)
        move = await self._replied(chat.conversation.next_move(seed, most, request.stop, **asked))
        action = as_returned(move, request, number)
        reasoning = chat.conversation.setup.chat.replies.reasoning(move.reply)
        self._chats.remember(chat, action, reasoning, move.completion.ids)
        stored = copy.copy(action)
        if request.tools:  # the client gets text, but the metrics must count them
            stored.tool_calls += tuple(call for call in move.action.tool_calls if call.error)
        self._answered[number] = chat.unseen, self._trimmed(move, number)._replace(action=stored)
        self._episode.tools = self._episode.tools or request.tools
        ids = move.completion.ids
        thought = _through_reasoning(chat.conversation.setup.chat, ids) if reasoning else 0
        return Answer(
            self._ids[number], action, reasoning, len(move.context.ids), len(ids), thought
        )

    def _count(self, request: ChatRequest) -> int:
        return len(self._chats.chat_for(request, apart=True).conversation.context().ids)

    def _trimmed(self, move: Move, number: int) -> Move:
        """Or each call would hold the experts of its whole context, until the episode ends."""
        routing, (_, before) = move.completion.routing, self._answered.get(number - 1, (None, None))
        if routing is None or before is None:
            return move
        kept = shared_length(move.context.ids, before.context.ids + before.completion.ids)
        new = routing[max(kept - 1, 0) :].copy()
        return move._replace(completion=replace(move.completion, routing=new))


def as_returned(move: Move, request: ChatRequest, number: int) -> Action:
    """As on a served model, a reply with a malformed call is plain text."""
    parsed = move.action
    if (
        not request.tools
        or request.tool_choice == "none"
        or any(c.error for c in parsed.tool_calls)
    ):
        parsed = Action(move.reply.answer)
    calls = parsed.tool_calls if request.parallel_tool_calls else parsed.tool_calls[:1]
    # An id that the model wrote stays, since its result must repeat it.
    named = (
        call
        if call.id and call.id in move.reply.answer
        else replace(call, id=f"call_{number}_{place}")
        for place, call in enumerate(calls)
    )
    action = Action(_before_stop_string(parsed, request.stop), named)
    vars(action).update(vars(move.action), tool_calls=action.tool_calls)
    return action


def _through_reasoning(chat: ChatFormat, ids: list[int]) -> int:
    """How many of `ids` it takes to close the reasoning."""
    close = chat.replies.close
    return bisect_left(range(len(ids)), True, key=lambda n: close in chat.decode(ids[:n]))


def _before_stop_string(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(each) for each in stop if each in text), default=len(text))]


@cache  # once for each value
def _warn_if_overruled(name: str, asked: float | None, used: float) -> None:
    if asked not in (None, used):
        _log.warning(
            "The agent asks for %s %g, but rollout.%s (%g) applies.", name, asked, name, used
        )
