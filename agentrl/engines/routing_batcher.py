"""For a mixture of experts: the cache also holds the experts that each token went through."""

import numpy as np
import torch

from agentrl.engines.batcher import Batcher, Generation, Work
from agentrl.engines.protocol import Decode
from agentrl.model.decoder import Decoder


class RoutingBatcher(Batcher):
    def __init__(self, model: Decoder, decode: Decode, cache_tokens: int) -> None:
        super().__init__(model, decode, cache_tokens)
        dtype = torch.uint8 if model.family.experts <= 256 else torch.int16
        shape = cache_tokens, *model.routers.shape
        self._chosen = torch.zeros(shape, dtype=dtype, device=model.device)

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        over = super().step()
        for each in over:  # their slots are free, but nothing has been written to them yet
            if each.request.wants_routing and each.finish_reason:
                slots = torch.as_tensor(each.slots[: len(each.ids) - 1], device=self._chosen.device)
                each.routing = self._chosen[slots].cpu().numpy()
        return over

    def _forward(self, work: list[Work]) -> None:
        with self._model.routers.watched() as routing:
            super()._forward(work)
        if work:
            slots = np.concatenate([g.slots[stop - count : stop] for g, count, stop in work])
            routing.write_own(self._chosen, torch.as_tensor(slots, device=self._chosen.device))
