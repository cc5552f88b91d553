"""One episode's calls to the gateway: their limits, and keeping them as turns."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from agentrl.config.playing import RolloutConfig
from agentrl.episode import Ending, Episode, EpisodeError, Message
from agentrl.errors import InputError, describe
from agentrl.rollout.conversations import Move
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.gateway.wire import Answer, ChatRequest, RefusalError
from agentrl.rollout.loop import add_turn, turn_seed
from agentrl.rollout.transcript import Context, shared_length

_TOO_LONG = "The maximum context length is exceeded"
_UNTRAINED = "untrained"
"""The model to ask for where a reply is not to be trained: every client can name one."""


class Calls(ABC):
    def __init__(self, episode: Episode, limits: RolloutConfig) -> None:
        self.refusals: dict[str, Ending] = {}
        """The limits that have refused a call, by what the client was told."""
        self.overlapped = False
        self.failure: EpisodeError | None = None
        self._episode, self._limits = episode, limits
        self._untrained: set[int] = set()
        self._ids: list[str] = []  # of the answer to each call that has arrived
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
        return [self._ids[number] for number in sorted(self._answered)]

    async def complete(self, request: ChatRequest) -> Answer:
        if len(self._answered) + len(self._sampling) >= self._limits.max_turns:
            message = f"This episode has had its rollout.max_turns ({self._limits.max_turns})."
            self.refusals[message] = Ending.MAX_TURNS
            raise RefusalError(message, code="max_turns")
        _refuse_a_misspelling(request.model)
        self.overlapped |= bool(self._sampling)
        number = len(self._ids)
        self._ids.append(f"{request.id_prefix}{turn_seed(self._episode, number):x}")
        if request.model == _UNTRAINED:
            self._untrained.add(number)
        with self._as_refusals():
            return await self._answer(request, number)

    def count(self, request: ChatRequest) -> int:
        with self._as_refusals():
            return self._count(request)

    @contextmanager
    def _as_refusals(self) -> Iterator[None]:
        try:
            yield
        except ContextFullError as full:
            self.refusals[_TOO_LONG] = Ending.CONTEXT_FULL
            message = f"{_TOO_LONG}: {full}."
            raise RefusalError(message, param="messages", code="context_length_exceeded") from full
        except InputError as error:  # the chat template or the recipe's agent refuses these
            raise RefusalError(str(error), param="messages") from error
        except EpisodeError as error:
            self.failure = error
            raise RefusalError(str(error), 500) from error
        except Exception as error:
            self.failure = EpisodeError(Ending.AGENT_ERROR, describe(error))
            raise RefusalError(str(self.failure), 500) from error

    def finish(self) -> None:
        """Drop the calls under way, and make a turn of each other one, in order of arrival."""
        for sampling in self._sampling:
            sampling.cancel()
        before: list[int] = []
        for number, (unseen, move) in sorted(self._answered.items()):
            ids = move.context.ids
            chained = move._replace(context=Context(ids, shared_length(ids, before)))
            add_turn(self._episode.turns, chained, unseen).trained = number not in self._untrained
            before = ids + move.completion.ids

    async def _replied(self, reply: Coroutine[Any, Any, Move]) -> Move:
        sampling = asyncio.create_task(reply)
        self._sampling.add(sampling)
        try:
            return await sampling
        finally:
            self._sampling.remove(sampling)
            self._last_busy = asyncio.get_running_loop().time()

    @abstractmethod
    def _count(self, request: ChatRequest) -> int: ...

    @abstractmethod
    async def _answer(self, request: ChatRequest, number: int) -> Answer:
        """It waits in `_replied`, and puts what is to be a turn in `_answered`."""


def _refuse_a_misspelling(model: str) -> None:
    """Any other name is the policy's, so the call would be trained."""
    name = model.lower()
    is_close = name.startswith("u") and get_close_matches(name, [_UNTRAINED], cutoff=0.8)
    if is_close and model != _UNTRAINED:
        raise RefusalError(f"model: did you mean '{_UNTRAINED}'?", param="model")
