"""Objects in Ray actors. Import this once connected: Ray reads its settings on import."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from agentrl.env.workers.worker import WorkerError
from agentrl.errors import InputError, RunError

_MEANT_FOR_THE_CALLER = (InputError, RunError, WorkerError, OSError)


class _Holder:
    def __init__(self, folder: str) -> None:
        self._held: Any = None
        os.environ["HOME"] = os.environ.get("AGENTRL_HOME", str(Path.home()))
        with suppress(OSError):  # so that a recipe's relative paths mean the same here
            os.chdir(folder)

    def hold(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._held = make(*arguments)

    def call(self, method: Callable[..., Any], arguments: Sequence[Any], options: Any) -> Any:
        return method(self._held, *arguments, **options)


class Actor:
    def __init__(self, name: str, **placing: Any) -> None:
        self.name = name
        holder: Any = ray.remote(_Holder)
        self.handle = holder.options(**{"num_cpus": 0} | placing).remote(str(Path.cwd()))

    def hold(self, make: Callable[..., Any], *arguments: Any) -> Any:
        return self.handle.hold.remote(make, *arguments)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.result(self.handle.call.remote(method, arguments, {}))

    def result(self, pending: Any) -> Any:
        try:
            return ray.get(pending)
        except RayTaskError as error:
            if isinstance(error.cause, _MEANT_FOR_THE_CALLER):
                raise error.cause from None
            raise RunError(f"{self.name} failed.\n{error}") from None
        except RayError as error:
            raise ActorLostError(
                f"{self.name} was lost: its process was killed or ran out of memory, or its node "
                "went away. The same command resumes from the last checkpoint."
            ) from error

    def kill(self) -> None:
        ray.kill(self.handle)


class ActorLostError(RunError):
    pass
