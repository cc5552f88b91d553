"""One episode's calls to the gateway: answering them, and keeping them as turns."""

import asyncio
import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from agentrl.config.playing import EvalConfig, RolloutConfig
from agentrl.episode import Action, Ending, Episode, EpisodeError, Message
from agentrl.errors import InputError, describe
from agentrl.rollout.conversations import Move
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.gateway.chats import Chats
from agentrl.rollout.gateway.wire import Answer, ChatRequest, RefusalError
from agentrl.rollout.loop import add_turn, turn_seed
from agentrl.rollout.transcript import Context, shared_length

_TOO_LONG = "The maximum context length is exceeded"
_log = logging.getLogger(__name__)


class Calls:
    def __init__(
        self, episode: Episode, chats: Chats, limits: RolloutConfig, evaluation: EvalConfig
    ) -> None:
        self._evaluation = evaluation
        self.refusals: dict[str, Ending] = {}
        """The limits that have refused a call, by what the client was told."""
        self.overlapped = False
        self.failure: EpisodeError | None = None
        self._episode, self._chats, self._limits = episode, chats, limits
        self._arrived = 0
        self._answered: dict[int, tuple[list[Message], Move]] = {}
        self._sampling: set[asyncio.Task[Move]] = set()
        self._last_busy = asyncio.get_running_loop().time()

    @property
    def idle_seconds(self) -> float:
        """Since the model last worked for this episode."""
        return 0 if self._sampling else asyncio.get_running_loop().time() - self._last_busy

    @property
    def answer_ids(self) -> list[str]:
        """In the order of the turns."""
        return [self._answer_id(number) for number in sorted(self._answered)]

    async def complete(self, request: ChatRequest) -> Answer:
        if len(self._answered) + len(self._sampling) >= self._limits.max_turns:
            message = f"This episode has had its rollout.max_turns ({self._limits.max_turns})."
            self.refusals[message] = Ending.MAX_TURNS
            raise RefusalError(message, code="max_turns")
        self.overlapped |= bool(self._sampling)
        number, self._arrived = self._arrived, self._arrived + 1
        try:
            return await self._answer(request, number)
        except ContextFullError as full:
            self.refusals[_TOO_LONG] = Ending.CONTEXT_FULL
            message = f"{_TOO_LONG}: {full}."
            raise RefusalError(message, param="messages", code="context_length_exceeded") from full
        except InputError as error:  # the chat template or the recipe's agent refuses these
            raise RefusalError(str(error), param="messages") from error
        except EpisodeError as error:
            self.failure = error
        except Exception as error:
            self.failure = EpisodeError(Ending.AGENT_ERROR, describe(error))
        raise RefusalError(str(self.failure), 500)

    def finish(self) -> None:
        """Drop the calls under way, and make a turn of each other one, in order of arrival."""
        for sampling in self._sampling:
            sampling.cancel()
        before: list[int] = []
        for _, (unseen, move) in sorted(self._answered.items()):
            ids = move.context.ids
            chained = move._replace(context=Context(ids, shared_length(ids, before)))
            add_turn(self._episode.turns, chained, unseen)
            before = ids + move.completion.ids

    def _trimmed(self, move: Move, number: int) -> Move:
        """Or each call would hold the experts of its whole context, until the episode ends."""
        routing, (_, before) = move.completion.routing, self._answered.get(number - 1, (None, None))
        if routing is None or before is None:
            return move
        kept = shared_length(move.context.ids, before.context.ids + before.completion.ids)
        new = routing[max(kept - 1, 0) :].copy()
        return move._replace(completion=replace(move.completion, routing=new))

    def _answer_id(self, number: int) -> str:
        return f"chatcmpl-{turn_seed(self._episode, number):x}"

    async def _answer(self, request: ChatRequest, number: int) -> Answer:
        chat = self._chats.chat_for(request)
        asked = {}
        for name in ("temperature", "top_p"):
            if self._episode.split == "train":
                _warn_if_overruled(name, getattr(request, name), getattr(self._limits, name))
            elif getattr(request, name) is not None and getattr(self._evaluation, name) is None:
                asked[name] = getattr(request, name)
        most = request.max_completion_tokens or request.max_tokens
        sampling = asyncio.create_task(
            chat.conversation.next_move(
                turn_seed(self._episode, number), most, request.stop, **asked
            )
        )
        self._sampling.add(sampling)
        try:
            move = await sampling
        finally:
            self._sampling.remove(sampling)
            self._last_busy = asyncio.get_running_loop().time()
        action = _as_returned(move, request, number)
        reasoning = chat.conversation.setup.chat.replies.reasoning(move.reply)
        self._chats.remember(chat, action, reasoning, move.completion.ids)
        stored = copy.copy(action)
        if request.tools:  # the client gets text, but the metrics must count them
            stored.tool_calls += tuple(call for call in move.action.tool_calls if call.error)
        self._answered[number] = chat.unseen, self._trimmed(move, number)._replace(action=stored)
        calls = action.tool_calls
        self._episode.tools = self._episode.tools or request.tools
        return Answer(
            id=self._answer_id(number),
            model=request.model,
            action=action,
            reasoning=reasoning,
            finish_reason="length" if action.cut_off else "tool_calls" if calls else "stop",
            prompt_tokens=len(move.context.ids),
            completion_tokens=len(move.completion.ids),
        )


def _as_returned(move: Move, request: ChatRequest, number: int) -> Action:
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


def _before_stop_string(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(each) for each in stop if each in text), default=len(text))]


@cache  # once for each value
def _warn_if_overruled(name: str, asked: float | None, used: float) -> None:
    if asked not in (None, used):
        _log.warning(
            "The agent asks for %s %g, but rollout.%s (%g) applies.", name, asked, name, used
        )
