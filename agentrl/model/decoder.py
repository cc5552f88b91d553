"""A model with its weights loaded, or one rank's part of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from agentrl.model import layers
from agentrl.model.attention import Attend, AttentionInputs, Ints, KeyValueStore, Layout
from agentrl.model.building import Build, build_module
from agentrl.model.files import ModelFiles
from agentrl.model.lora import initial_adapter, is_adapter
from agentrl.model.parallel import local, local_region, whole
from agentrl.model.weights import HEAD, hugging_face_name, load_weights, stored_as


class Decoder:
    """fp32 weights, with the head apart so that it runs only where it is needed."""

    def __init__(self, files: ModelFiles, build: Build) -> None:
        self.config, self.build = files.config, build
        self.device, self.mesh = build.device, build.mesh
        self.module = build_module(files.config, build)
        self._sharded = [part for part in self.module.modules() if isinstance(part, FSDPModule)]
        stored = self.weights()
        for name in filter(is_adapter, list(stored)):
            weight = stored.pop(name)
            local(weight).copy_(
                initial_adapter(name, weight.shape, build.seed)[local_region(weight)]
            )
        if build.value_head:
            local(stored.pop(HEAD)).zero_()
        load_weights(stored, files.folder, skip_head=build.value_head)

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """Each parameter once, under TorchTitan's name for it."""
        return {
            name.replace("_checkpoint_wrapped_module.", ""): parameter
            for name, parameter in self.module.named_parameters()
        }

    def own_tokens(self, count: int) -> range:
        """Those of a batch that this context rank holds. It may reach past them, into padding."""
        degrees = self.mesh.degrees
        share = -(-count // (degrees.context * degrees.tensor)) * degrees.tensor
        return range(share * self.mesh.context_rank, share * (self.mesh.context_rank + 1))

    def run(
        self,
        tokens: Ints,
        layout: Layout,
        read: layers.Read,
        cache: KeyValueStore | None = None,
        attend: Attend | None = None,
    ) -> Tensor:
        """`read` is given the hidden states of `own_tokens`. `attend` replaces the kernel."""
        own = self.own_tokens(len(tokens))
        padding = len(own) * self.mesh.degrees.context - len(tokens)
        layout = layout.padded(padding)
        ids, positions = (
            torch.as_tensor(array[None, own.start : own.stop], device=self.device)
            for array in (np.pad(tokens, (0, padding)), layout.positions())
        )
        attend = attend or self.build.kernels.attention(layout, self.device)
        attend = self.mesh.over_whole_context(attend)
        with self._precision():
            result: Tensor = self.module(ids, positions, AttentionInputs(attend, cache), read)
        if not torch.is_grad_enabled():
            # FSDP leaves the head whole for a backward pass, and would keep using that copy.
            for part in self._sharded:
                part.reshard()
        return result

    def hidden(
        self,
        tokens: Ints,
        layout: Layout,
        cache: KeyValueStore | None = None,
        attend: Attend | None = None,
    ) -> Tensor:
        return self.run(tokens, layout, lambda hidden_TD, project: hidden_TD, cache, attend)

    def logits(self, hidden_TD: Tensor) -> Tensor:
        """Only for a model that is not sharded."""
        with self._precision():
            return layers.project(self.module.lm_head.weight, hidden_TD)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        adapted = [part for part in self.module.modules() if hasattr(part, "_lora_scaling")]
        scales = [part._lora_scaling for part in adapted]
        for part in adapted:
            part._lora_scaling = 0.0
        try:
            yield
        finally:
            for part, scale in zip(adapted, scales, strict=True):
                part._lora_scaling = scale

    def manifest(self) -> dict[str, list[int]]:
        """The names and shapes that `whole_tensors` gives."""
        return {
            stored_name: list(part.shape)
            for name, weight in self.weights().items()
            if not is_adapter(name)
            for stored_name, part in stored_as(name, torch.empty(weight.shape, device="meta"))
        }

    def whole_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """As Hugging Face stores them, adapters merged, one at a time. All ranks must go along."""
        weights = self.weights()
        for name, weight in weights.items():
            factors = [name.replace(".weight", f".lora_{factor}.weight") for factor in "ba"]
            if self.build.lora and name.endswith(".weight") and factors[0] in weights:
                base, b, a = (
                    whole(weights[n], self.device, torch.float32) for n in [name, *factors]
                )
                yield from stored_as(name, base.addmm(b, a, alpha=self.build.lora.scale).to(dtype))
            elif not is_adapter(name):
                yield from stored_as(name, whole(weight, self.device, dtype))

    def whole_adapters(self) -> list[tuple[str, Tensor]]:
        return [
            (hugging_face_name(name), whole(weight, self.device, torch.float32).cpu())
            for name, weight in self.weights().items()
            if is_adapter(name)
        ]

    def _precision(self) -> torch.autocast:
        casts = self.build.bf16 and not self._sharded  # FSDP casts the weights as it gathers them
        return torch.autocast(self.device.type, torch.bfloat16, enabled=casts)
