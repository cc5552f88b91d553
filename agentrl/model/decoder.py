"""A model with its weights loaded, or one rank's part of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from agentrl.model.attention import Ints, Layout
from agentrl.model.building import Build, build_module
from agentrl.model.hf.files import ModelFiles
from agentrl.model.hf.lora import initial_adapter, is_adapter
from agentrl.model.hf.weights import HEAD, load_weights, read_tensors, stored_shapes
from agentrl.model.mixing import Cache, Mixing, Read
from agentrl.model.parallel import local, local_region, whole
from agentrl.model.parameters import Parameters
from agentrl.model.routing import Routers


class Decoder:
    """fp32 weights, with the head apart so that it runs only where it is needed."""

    def __init__(self, files: ModelFiles, build: Build) -> None:
        self.family, self.config, self.build = files.family, files.config, build
        self.device, self.mesh, self._folder = build.device, build.mesh, files.folder
        stored = stored_shapes(files.folder)
        self.names = files.family.weight_names(stored)
        self._carried = {name: stored[name] for name in filter(self.names.is_carried, stored)}
        self.module = build_module(files.family, build)
        self.routers = Routers(files.family, files.family.parts(self.module))
        self._sharded = [part for part in self.module.modules() if isinstance(part, FSDPModule)]
        for name, weight in self.weights().items():
            if is_adapter(name):
                first = initial_adapter(name, weight.shape, build.seed)
                local(weight).copy_(first[local_region(weight)])
            elif name == HEAD and build.value_head:
                local(weight).zero_()
        self._load()

    def _load(self) -> None:
        """All but adapters and a value head."""
        own = {name: each for name, each in self.weights().items() if not is_adapter(name)}
        if self.build.value_head:
            del own[HEAD]
        load_weights(
            own | self._buffers(), self.names, self._folder, skip_head=self.build.value_head
        )

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """Each parameter once, under its family's name for it."""
        return {_plain_name(name): each for name, each in self.module.named_parameters()}

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self.family, self.module)

    def own_tokens(self, count: int) -> range:
        """Those of a batch that this context rank holds. It may reach past them, into padding."""
        degrees = self.mesh.degrees
        share = -(-count // (degrees.context * degrees.tensor)) * degrees.tensor
        return range(share * self.mesh.context_rank, share * (self.mesh.context_rank + 1))

    def run(self, tokens: Ints, layout: Layout, read: Read, cache: Cache | None = None) -> Tensor:
        """`read` is given the hidden states of `own_tokens`."""
        own = self.own_tokens(len(tokens))
        padding = len(own) * self.mesh.degrees.context - len(tokens)
        layout = layout.padded(padding)
        ids, positions = (
            torch.as_tensor(array[None, own.start : own.stop], device=self.device)
            for array in (np.pad(tokens, (0, padding)), layout.positions())
        )
        mixing = Mixing(layout, self.build.kernels, self.mesh, self.device, cache)
        with self._precision():
            result: Tensor = self.module(ids, positions, mixing, read)
        if not torch.is_grad_enabled():
            # FSDP leaves the head whole for a backward pass, and would keep using that copy.
            for part in self._sharded:
                part.reshard()
        return result

    def hidden(self, tokens: Ints, layout: Layout, cache: Cache | None = None) -> Tensor:
        return self.run(tokens, layout, lambda hidden_TD, project: hidden_TD, cache)

    def logits(self, hidden_TD: Tensor) -> Tensor:
        """Only for a model that is not sharded."""
        with self._precision():
            logits_TV: Tensor = self.module.lm_head.project(hidden_TD)
        return logits_TV.float()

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

    def manifest(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """`whole_tensors` and then `carried`, on the meta device."""
        empty = partial(torch.empty, dtype=dtype, device="meta")
        own = {
            n: empty(w.shape, dtype=self._served_dtype(n, dtype))
            for n, w in self.weights().items()
            if not is_adapter(n)
        }
        own |= {name: each.to("meta") for name, each in self._buffers().items()}
        stored = dict(item for name in own for item in self.names.stored_as(name, own[name]))
        return stored | self.carried(dtype)

    def carried(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """What its files hold beside the module, such as a vision tower. On the meta device."""
        return {n: torch.empty(s, dtype=dtype, device="meta") for n, s in self._carried.items()}

    def read_carried(self, among: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """Those of these tensors that are `carried`. No other rank needs to go along."""
        names = [name for name in among if name in self._carried]
        read = read_tensors(self._folder, names) if names else ()
        return {name: tensor.to(device, among[name].dtype) for name, tensor in read}

    def whole_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """As its files have them, adapters merged, one at a time. All ranks must go along."""
        weights, stored_as = self.weights(), self.names.stored_as
        for name, weight in weights.items():
            factors = [name.replace(".weight", f".lora_{factor}.weight") for factor in "ba"]
            if self.build.lora and name.endswith(".weight") and factors[0] in weights:
                base, b, a = (self._whole(n, weights[n], torch.float32) for n in [name, *factors])
                yield from stored_as(name, base.addmm(b, a, alpha=self.build.lora.scale).to(dtype))
            elif not is_adapter(name):
                yield from stored_as(
                    name, self._whole(name, weight, self._served_dtype(name, dtype))
                )
        for name, buffer in self._buffers().items():  # in bf16, a router's bias picks other experts
            yield from stored_as(name, self._whole(name, buffer, buffer.dtype))

    def whole_adapters(self) -> list[tuple[str, Tensor]]:
        return [
            (self.names.adapter_name(name), self._whole(name, weight, torch.float32).cpu())
            for name, weight in self.weights().items()
            if is_adapter(name)
        ]

    def _whole(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return whole(tensor, self.device, dtype)

    def _served_dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if name.endswith(self.family.served_in_fp32) else dtype

    def _buffers(self) -> dict[str, Tensor]:
        """Those that the files hold. Training leaves them as they are."""
        return {
            _plain_name(f"{path}.{name}"): buffer
            for path, part in self.module.named_modules()
            for name, buffer in part.named_buffers(recurse=False)
            if name not in part._non_persistent_buffers_set
        }

    def _precision(self) -> torch.autocast:
        casts = self.build.bf16 and not self._sharded  # FSDP casts the weights as it gathers them
        return torch.autocast(self.device.type, torch.bfloat16, enabled=casts)


def _plain_name(name: str) -> str:
    return name.replace("_checkpoint_wrapped_module.", "")
