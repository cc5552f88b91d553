"""Environment workers spread over a Ray cluster's nodes."""

import threading
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from agentrl.cluster.connection import connected
from agentrl.config.schema import Recipe
from agentrl.env.pools import ProcessPool
from agentrl.env.workers.worker import Worker, WorkerError
from agentrl.errors import RunError

if TYPE_CHECKING:
    from agentrl.cluster.actors import Actor


class RayPool(ProcessPool):
    """It connects when the first worker starts, so checking a recipe needs no Ray."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.env is not None
        super().__init__(recipe.env, lambda target, python: _RayWorker(self, target, python))
        self._recipe, self._lock = recipe, threading.Lock()
        self._connection: ExitStack | None = None

    def new_actor(self) -> "Actor":
        with self._lock:
            if self._connection is None:
                stack = ExitStack()
                stack.enter_context(connected(self._recipe))
                self._connection = stack
        from agentrl.cluster.actors import Actor

        return Actor("Its actor", scheduling_strategy="SPREAD")

    def close(self) -> None:
        super().close()
        if self._connection is not None:
            self._connection.close()


class _RayWorker:
    """The actor keeps the deadline, and its child runs the environment and may be killed."""

    def __init__(self, pool: RayPool, target: str, python: str | None) -> None:
        self._pool, self._arguments = pool, (target, python)
        self._actor: Actor | None = None
        self._retired = False

    @property
    def running(self) -> bool:
        return self._actor is not None and bool(self._call(lambda worker: worker.running))

    def start(self) -> None:
        if self._actor is None and not self._retired:
            try:
                self._actor = self._pool.new_actor()
            except RunError as error:
                raise WorkerError(str(error)) from error
            self._actor.hold(Worker, *self._arguments)
        self._call(Worker.start)

    def request(self, method: str, argument: Any, timeout: float) -> Any:
        return self._call(Worker.request, method, argument, timeout)

    def interrupt(self) -> None:
        with suppress(WorkerError):
            self._call(Worker.interrupt)

    def kill(self) -> None:
        self._retired = True
        if (actor := self._actor) is not None:
            actor.kill()

    def _call(self, *arguments: Any) -> Any:
        if self._actor is None or self._retired:
            raise WorkerError("lost its process")
        try:
            return self._actor.call(*arguments)
        except RunError as error:
            self._actor = None  # the next episode gets a new one
            raise WorkerError("lost its actor") from error
