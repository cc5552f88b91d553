"""A checkpoint's model, read a tensor at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from agentrl.config.training import LoraConfig
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.files import ModelFiles
from agentrl.model.lora import is_adapter
from agentrl.model.weights import reading_weights
from agentrl.trainer.state_files import StateReader


class StoredModel(Decoder):
    """It holds no weights, and so can only be exported. What was not trained is the base's."""

    def __init__(self, base: ModelFiles, lora: LoraConfig | None, checkpoint: Path) -> None:
        self._base, self._state = base.folder, StateReader(checkpoint)
        super().__init__(base, Build(2, lora=lora, device=torch.device("meta")))

    def load(self, folder: Path) -> None:
        pass

    def whole_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        weights, manifest = self.weights(), self.manifest(dtype)
        own = {name: w for name, w in weights.items() if not is_adapter(name)} | self._buffers()
        with reading_weights(own, self.names, self._base) as fill:
            for name, empty in own.items():
                if empty.requires_grad:
                    tensor = self._trained(name, empty)
                else:
                    fill(name, tensor := torch.empty_like(empty, device="cpu"))
                factors = [name.replace(".weight", f".lora_{factor}.weight") for factor in "ba"]
                if self.build.lora and name.endswith(".weight") and factors[0] in weights:
                    b, a = (self._trained(factor, weights[factor]) for factor in factors)
                    tensor = tensor.addmm(b, a, alpha=self.build.lora.scale)
                for stored, piece in self.names.stored_as(name, tensor):
                    yield stored, piece.to(manifest[stored].dtype)

    def whole_adapters(self) -> list[tuple[str, Tensor]]:
        return [
            (self.names.adapter_name(name), self._trained(name, weight))
            for name, weight in self.weights().items()
            if is_adapter(name)
        ]

    def _trained(self, name: str, like: Tensor) -> Tensor:
        tensor = torch.empty_like(like, device="cpu")
        self._state.load({f"model.{name}": tensor}, alone=True)
        return tensor
