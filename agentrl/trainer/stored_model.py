"""A checkpoint's model, read a tensor at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from agentrl.config.training import LoraConfig
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.hf.files import ModelFiles
from agentrl.model.hf.lora import is_adapter
from agentrl.model.hf.weights import reading_weights
from agentrl.trainer.state_files import StateReader


class StoredModel(Decoder):
    """It holds no weights, and so can only be exported. What was not trained is the base's."""

    def __init__(self, base: ModelFiles, lora: LoraConfig | None, checkpoint: Path) -> None:
        super().__init__(base, Build(2, lora=lora, device=torch.device("meta")))
        self.device, self._state = torch.device("cpu"), StateReader(checkpoint)

    def _load(self) -> None:
        pass

    def whole_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        own = {name: each for name, each in self.weights().items() if not is_adapter(name)}
        with reading_weights(own | self._buffers(), self.names, self._folder) as self._read_base:
            yield from super().whole_tensors(dtype)

    def _whole(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        read = torch.empty_like(tensor, device=self.device)
        if tensor.requires_grad:
            self._state.load({f"model.{name}": read}, alone=True)
        else:
            self._read_base(name, read)
        return read.to(dtype)
