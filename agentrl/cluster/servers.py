"""vLLM servers on a Ray cluster's nodes."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from agentrl.cluster.actors import Actor, ActorLostError
from agentrl.cluster.reservation import Reservation
from agentrl.config.training import ModelConfig
from agentrl.engines.vllm.launch import Launch
from agentrl.engines.vllm.server import LocalServer
from agentrl.errors import InputError
from agentrl.model.hf.hub import locate_model
from agentrl.processes import LOOPBACK, free_port

_WATCH_SECONDS = 2


def _local_server(download: ModelConfig | None, launch: Launch, *place: Any) -> LocalServer:
    if download is not None:
        launch = launch.with_model(locate_model(download))
    return LocalServer(launch, *place)


class RayServer:
    """On each of its nodes an actor owns a process, which ends when the actor does."""

    def __init__(
        self,
        reservation: Reservation,
        launch: Launch,
        devices: Sequence[int],
        log: Path,
        download: ModelConfig | None = None,
    ) -> None:
        held = reservation.devices
        self._nodes = [list(own) for _, own in groupby(devices, lambda device: held[device].node)]
        if len({len(own) for own in self._nodes}) > 1:
            raise InputError(
                f"cluster.placement: a server's devices lie on its nodes as {self._nodes}. "
                "vLLM needs equally many on each."
            )
        self._reservation, self._launch, self._log = reservation, launch, log
        self._download = download
        is_here = {each.address for each in held} == {reservation.own_address}
        self._hosts = [LOOPBACK if is_here else held[own[0]].address for own in self._nodes]
        self.key: str | None = None
        self._actors: list[Actor] = []
        self._watch: threading.Thread | None = None
        self._stopping = threading.Event()
        self._death: str | None = None

    def start(self) -> str:
        self.stop()
        reserved, name = self._reservation, "A vLLM server's actor"
        self._actors = actors = [reserved.actor(name, own[0]) for own in self._nodes]
        launch, port = self._launch.seeded(), actors[0].call(lambda _: free_port())
        holding = []
        for node, (actor, own) in enumerate(zip(actors, self._nodes, strict=True)):
            log = self._log.with_stem(f"{self._log.stem}-node-{node}") if node else self._log
            place = [reserved.devices[device].id for device in own], log, self._hosts[node]
            part = launch.on_node(node, self._hosts, port)
            holding.append(actor.hold(_local_server, self._download, part, *place))
        for actor, pending in zip(actors, holding, strict=True):
            actor.result(pending)
        self.key = actors[0].call(lambda server: server.key)
        url, *_ = [actor.call(LocalServer.start) for actor in actors]
        if len(actors) > 1:
            self._watch = threading.Thread(target=self._end_together, daemon=True)
            self._watch.start()
        return str(url)

    def death(self) -> str | None:
        try:
            deaths = (actor.call(LocalServer.death) for actor in self._actors)
            return self._death or next(filter(None, deaths), None)
        except ActorLostError:
            return "Its actor was lost."

    def stop(self) -> None:
        self._stopping.set()
        if self._watch is not None:
            self._watch.join()
        self._end_processes()
        for actor in self._actors:
            actor.kill()
        self._actors, self._watch, self._death = [], None, None
        self._stopping.clear()

    def _end_together(self) -> None:
        """Without one of the others, the first node would hang and still look healthy."""
        while not self._stopping.wait(_WATCH_SECONDS):
            if death := self.death():
                self._death = death
                self._end_processes()
                return

    def _end_processes(self) -> None:
        for actor in self._actors:
            with suppress(ActorLostError):
                actor.call(lambda server: server and server.stop())
