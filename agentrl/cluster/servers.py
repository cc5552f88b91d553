"""vLLM servers on a Ray cluster's nodes."""

from collections.abc import Sequence
from pathlib import Path

from agentrl.cluster.actors import Actor, ActorLostError
from agentrl.cluster.reservation import Reservation
from agentrl.engines.vllm.launch import Launch, LocalServer
from agentrl.errors import InputError


class RayServer:
    """An actor owns the server's process, which ends when the actor does."""

    def __init__(
        self, reservation: Reservation, launch: Launch, devices: Sequence[int], log: Path
    ) -> None:
        places = [reservation.devices[device] for device in devices]
        if len({place.node for place in places}) > 1:
            raise InputError(
                f"cluster.placement: a server's devices, {list(devices)}, lie on several nodes. "
                "Lower engine.tensor_parallel, or start that server yourself for engine.urls."
            )
        self._reservation, self._device = reservation, devices[0]
        self._arguments = launch, [place.id for place in places], log, places[0].address
        self._actor: Actor | None = None

    def start(self) -> str:
        self.stop()
        self._actor = actor = self._reservation.actor("A vLLM server's actor", self._device)
        actor.result(actor.hold(LocalServer, *self._arguments))
        return str(actor.call(LocalServer.start))

    def death(self) -> str | None:
        try:
            return self._actor and self._actor.call(LocalServer.death)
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
