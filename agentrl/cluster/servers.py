"""vLLM servers on a Ray cluster's nodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray.util import get_node_ip_address

from agentrl.cluster.actors import Actor, ActorLostError
from agentrl.cluster.reservation import Reservation
from agentrl.config.training import ModelConfig
from agentrl.engines.vllm.launch import Launch
from agentrl.engines.vllm.server import LocalServer
from agentrl.errors import InputError
from agentrl.model.hub import locate_model
from agentrl.processes import LOOPBACK


def _local_server(download: ModelConfig | None, launch: Launch, *place: Any) -> LocalServer:
    if download is not None:
        launch = launch.with_model(locate_model(download))
    return LocalServer(launch, *place)


class RayServer:
    """An actor owns the server's process, which ends when the actor does."""

    def __init__(
        self,
        reservation: Reservation,
        launch: Launch,
        devices: Sequence[int],
        log: Path,
        download: ModelConfig | None = None,
    ) -> None:
        places = [reservation.devices[device] for device in devices]
        if len({place.node for place in places}) > 1:
            raise InputError(
                f"cluster.placement: a server's devices, {list(devices)}, lie on several nodes. "
                "Lower engine.tensor_parallel, or start that server yourself for engine.urls."
            )
        self._reservation, self._device = reservation, devices[0]
        is_here = {each.address for each in reservation.devices} == {get_node_ip_address()}
        host = LOOPBACK if is_here else places[0].address
        self._arguments = download, launch, [place.id for place in places], log, host
        self.key: str | None = None
        self._actor: Actor | None = None

    def start(self) -> str:
        self.stop()
        self._actor = actor = self._reservation.actor("A vLLM server's actor", self._device)
        actor.result(actor.hold(_local_server, *self._arguments))
        self.key = actor.call(lambda server: server.key)
        return str(actor.call(LocalServer.start))

    def death(self) -> str | None:
        try:
            return self._actor.call(LocalServer.death) if self._actor else None
        except ActorLostError:
            return "Its actor was lost."

    def stop(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            try:
                actor.call(lambda server: server and server.stop())
            except ActorLostError:
                return
            actor.kill()
