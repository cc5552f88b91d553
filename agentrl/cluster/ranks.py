"""Trainer ranks as Ray actors."""

import os
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
import torch
import torch.distributed as dist
from ray import cloudpickle
from torch._C._distributed_c10d import TCPStore

from agentrl.cluster.actors import ActorLostError
from agentrl.cluster.reservation import Reservation
from agentrl.config.cluster import DeviceKind
from agentrl.errors import InputError, RunError, describe
from agentrl.model.devices.ascend_setup import users_variables
from agentrl.model.devices.backend import claim_device
from agentrl.model.devices.compute import explaining_memory
from agentrl.trainer.outlet import serve_store
from agentrl.trainer.rank import Rank, RankSetup, join_ranks

P = ParamSpec("P")
T = TypeVar("T")

_CAUSE_SECONDS = 3
_POLL_SECONDS = 0.1
_OUTCOME = "agentrl/outcome"


class _RankActor:
    def __init__(self, kind: DeviceKind, neighbours: int, users: Mapping[str, str]) -> None:
        # A cluster that was running already has not seen the shell that started this run.
        os.environ.update({**users, **os.environ})
        self._device = claim_device(kind)  # Ray shows each actor its own device alone
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // neighbours))

    def host_rendezvous(self, address: str) -> int:
        self._store = serve_store(address)
        return self._store.port

    def join(self, address: str, port: int, rank: int, ranks: int) -> None:
        join_ranks(TCPStore(address, port), rank, ranks, self._device)

    def check_collectives(self) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        sent = torch.arange(ranks, dtype=torch.float32, device=self._device) + ranks * rank
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        dist.all_reduce(sent)
        sums = [ranks * (i + ranks * (ranks - 1) / 2) for i in range(ranks)]
        if received.tolist() != [ranks * i + rank for i in range(ranks)] or sent.tolist() != sums:
            raise RunError(f"A collective gave rank {rank} wrong numbers.")

    def build(self, setup: RankSetup) -> None:
        self._rank = explaining_memory(lambda: Rank(setup))

    def run(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return explaining_memory(lambda: method(self._rank, *args, **kwargs))

    def start(self, method: Callable[[Rank, Path], Future[Any]], folder: Path) -> None:
        """It ends while later calls run, and those may hang, so the store takes its outcome."""

        def report(done: Future[Any]) -> None:
            outcome: Any = pickle.dumps(done.exception() or done.result())
            self._store.set(_OUTCOME, outcome)

        started = self.run(method, folder)
        if dist.get_rank() == 0:
            started.add_done_callback(report)


class RayTrainerGroup:
    def __init__(self, reservation: Reservation, devices: Sequence[int]) -> None:
        places = [reservation.devices[device] for device in devices]
        self._actors = [
            reservation.actor(f"Trainer rank {rank} (on {places[rank].address})", device)
            for rank, device in enumerate(devices)
        ]
        self._failure: Exception | None = None
        self._watcher = ThreadPoolExecutor(1, "agentrl-ranks")
        self._started: list[Future[Any]] = []
        addresses = [place.address for place in places]
        pairs = zip(self._actors, addresses, strict=True)
        kind, users = reservation.kind, users_variables()
        self._gather([a.hold(_RankActor, kind, addresses.count(at), users) for a, at in pairs])
        rendezvous = addresses[0], self._actors[0].call(_RankActor.host_rendezvous, addresses[0])
        self._store = TCPStore(*rendezvous)
        self._gather(
            [
                actor.handle.call.remote(_RankActor.join, (*rendezvous, rank, len(devices)), {})
                for rank, actor in enumerate(self._actors)
            ]
        )

    def build(self, setup: RankSetup) -> None:
        for name, value in setup.objects.items():
            try:
                cloudpickle.dumps(value)
            except Exception as error:
                raise InputError(
                    f"loss.policy: {name} cannot be sent to the other ranks. {describe(error)}. "
                    "Save it in a file, and name it as file.py:function."
                ) from error
        self._on_all(_RankActor.build, setup)

    def run(
        self, method: Callable[Concatenate[Rank, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        result: T = self._on_all(_RankActor.run, method, *args, **kwargs)
        return result

    def start(self, method: Callable[[Rank, Path], Future[T]], folder: Path) -> Future[T]:
        wait(self._started)
        self._on_all(_RankActor.start, method, folder)
        self._started = [self._watcher.submit(self._outcome)]
        return self._started[0]

    def check_collectives(self) -> None:
        self._on_all(_RankActor.check_collectives)

    def check(self) -> None:
        pings = [actor.handle.__ray_ready__.remote() for actor in self._actors]
        answered, _ = ray.wait(pings, num_returns=len(pings), timeout=1)
        for ping in answered:
            try:
                self._actors[pings.index(ping)].result(ping)
            except ActorLostError as error:
                raise self._failure or error from None

    def _outcome(self) -> Any:
        try:
            while not self._store.check([_OUTCOME]):
                self.check()
                time.sleep(_POLL_SECONDS)
            outcome = pickle.loads(self._store.get(_OUTCOME))
            self._store.delete_key(_OUTCOME)
        except dist.DistError as error:
            outcome = error
        if isinstance(outcome, Exception) and not isinstance(outcome, OSError):
            time.sleep(_CAUSE_SECONDS)  # Ray is the last to notice a lost rank
            self.check()
            raise RunError(f"The trainer ranks failed. {describe(outcome)}")
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    def _on_all(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._failure is not None:
            raise self._failure
        once = ray.put(args)
        return self._gather([a.handle.call.remote(method, once, kwargs) for a in self._actors])

    def _gather(self, pending: list[Any]) -> Any:
        waiting = pending
        while waiting:
            (done,), waiting = ray.wait(waiting)
            if self._errors([done], pending):
                # A lost rank makes the others fail too, and their errors may come first.
                over, _ = ray.wait(pending, num_returns=len(pending), timeout=_CAUSE_SECONDS)
                errors = self._errors(over, pending)
                self._failure = min(errors, key=lambda e: not isinstance(e, ActorLostError))
                wait(self._started)  # a checkpoint from before the failure is still good
                for actor in self._actors:  # the others would wait in a collective
                    actor.kill()
                raise self._failure
        return ray.get(pending[0])

    def _errors(self, done: list[Any], pending: list[Any]) -> list[Exception]:
        errors: list[Exception] = []
        for each in done:
            try:
                self._actors[pending.index(each)].result(each)
            except (ValueError, RunError, OSError) as error:
                errors.append(error)
        return errors
