"""Asking a judge each question once, however many episodes have it."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from agentrl.digests import digest_of
from agentrl.engines.endpoint import EndpointError

T = TypeVar("T")

_REMEMBERED = 2**15


class AskedOnce(Generic[T]):
    """An error goes to those who are waiting for that answer, and is not remembered."""

    def __init__(self) -> None:
        self._answers = OrderedDict[str, T]()
        self._open: dict[str, asyncio.Future[EndpointError | None]] = {}

    async def answer(self, question: str, ask: Callable[[], Awaitable[T]]) -> T:
        key = digest_of([question])
        while key in self._open:  # if the one who asks is cancelled, another takes over
            if failure := await asyncio.shield(self._open[key]):
                raise failure
        if key not in self._answers:
            self._open[key], failure = asyncio.get_running_loop().create_future(), None
            try:
                self._answers[key] = await ask()
            except EndpointError as error:
                failure = error
                raise
            finally:
                self._open.pop(key).set_result(failure)
        self._answers.move_to_end(key)
        if len(self._answers) > _REMEMBERED:
            self._answers.popitem(last=False)
        return self._answers[key]
