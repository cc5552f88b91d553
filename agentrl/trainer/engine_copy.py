"""Keeping the embedded engine's whole copy of a sharded model up to date."""

import asyncio

import torch

from agentrl.engines.vllm.standalone.agentrl_routes import locate, plan_route
from agentrl.engines.vllm.standalone.agentrl_sync import Inlet, Manifest
from agentrl.model.decoder import Decoder
from agentrl.trainer.group_weights import GroupWeights

_HOST = torch.device("cpu")  # a handle does not open in the process that made it


class EngineCopy:
    """It takes weights as a vLLM worker does. `address` is this machine's, for the ranks."""

    def __init__(self, model: Decoder, weights: GroupWeights, address: str) -> None:
        self._model, self._weights, self._address = model, weights, address
        self._inlet: Inlet | None = None
        self._manifest: Manifest | None = None

    async def refresh(self) -> None:
        # A route that an interrupt left in the middle of a sync is not used again.
        inlet, self._inlet = self._inlet, None
        inlet = inlet or await self._join()
        self._manifest = manifest = self._manifest or await self._weights.manifest()
        await asyncio.gather(
            asyncio.to_thread(self._load, inlet, manifest), self._weights.send([0])
        )
        self._inlet = inlet

    async def _join(self) -> Inlet:
        weights = self._weights
        route = plan_route(await weights.places(), [locate(_HOST)], 0, 1, "auto")
        addresses = await weights.listen(route, self._address)
        joining = asyncio.to_thread(Inlet, route, addresses, 0, _HOST, weights.config.timeout)
        inlet, _ = await asyncio.gather(joining, weights.connect(0))
        await weights.admit(0)
        return inlet

    def _load(self, inlet: Inlet, manifest: Manifest) -> None:
        weights, stored_as = self._model.weights(), self._model.names.stored_as
        targets = dict(item for name in weights for item in stored_as(name, weights[name].detach()))
        for name, tensor in inlet.tensors(manifest):
            if name in targets:  # training changes no buffer and no vision tower
                targets.pop(name).copy_(tensor)
        assert not targets, f"{next(iter(targets))} was not sent"
