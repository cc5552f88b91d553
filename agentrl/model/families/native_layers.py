"""The layers that replace TorchTitan's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.functional import embedding
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from agentrl.model import titan
from agentrl.model.kernels.cpu import linear
from agentrl.model.mixing import Mixing, Read
from agentrl.model.parallel import on_shards


class Model(titan.Qwen3Model):  # type: ignore[misc]
    """Its head is read within the forward pass, the only time that FSDP has the weights whole."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.Qwen3Model.Config):  # type: ignore[misc]
        pass

    _skip_lm_head = True

    def forward(self, tokens: Tensor, positions: Tensor, mixing: Mixing, read: Read) -> Any:
        return self.lm_head(super().forward(tokens, positions, mixing), read)


class Linear(titan.Linear):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(titan.Linear.Config):  # type: ignore[misc]
        pass

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Head(titan.Linear):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(titan.Linear.Config):  # type: ignore[misc]
        pass

    def forward(self, input: Tensor, read: Read) -> Tensor:
        hidden_BTD = input.to_local() if isinstance(input, DTensor) else input
        return read(hidden_BTD[0], partial(_project, self.weight))

    def project(self, hidden_TD: Tensor) -> Tensor:
        return _project(self.weight, hidden_TD)


def _project(weight_VD: Tensor, hidden_TD: Tensor) -> Tensor:
    if not isinstance(weight_VD, DTensor):
        return linear(hidden_TD, weight_VD).contiguous()
    logits_TV = linear(
        DTensor.from_local(hidden_TD, weight_VD.device_mesh, [Replicate()]), weight_VD
    )
    assert isinstance(logits_TV, DTensor)
    return logits_TV.full_tensor()


class TndAttention(titan.Module):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(titan.Module.Config):  # type: ignore[misc]
        layer: int

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.layer = config.layer

    # TorchTitan's sharding rules refer to these arguments by name.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        q_BLNH: Tensor,
        k_BLNH: Tensor,
        v_BLNH: Tensor,
        *,
        attention_masks: Mixing,
        scale: float,
        **_: object,
    ) -> Tensor:
        v_TNH = v_BLNH[0]
        q_TNH, k_TNH = q_BLNH[0].to(v_TNH.dtype), k_BLNH[0].to(v_TNH.dtype)  # norms may give fp32
        output_TNH: Tensor = attention_masks.attend(self.layer, q_TNH, k_TNH, v_TNH, scale)
        return output_TNH[None]


class HuggingFaceRoPE(titan.CosSinRoPE):  # type: ignore[misc]
    """Takes its frequencies from transformers: the stock class lacks llama3 and YaRN's factor."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.CosSinRoPE.Config):  # type: ignore[misc]
        source: Any
        kernel: Callable[..., Tensor] | None

    def forward(self, query: Tensor, key: Tensor, positions: Tensor) -> Any:
        if isinstance(query, DTensor):
            return super().forward(query, key, positions)
        return self.apply_rotary_emb(query, key, embedding(positions[..., None], self.cache))

    def apply_rotary_emb(self, query: Tensor, key: Tensor, rope_cache: Tensor) -> Any:
        kernel, (cos, sin) = self.config.kernel or _rotate, rope_cache.chunk(2, dim=-1)
        return on_shards(kernel, query, cos, sin), on_shards(kernel, key, cos, sin)

    def _precompute_cache(self) -> Tensor:
        source, size = self.config.source, self.config.dim
        rope = source.rope_parameters
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, factor = 1.0 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](source)
        positions = torch.arange(self.config.max_seq_len, dtype=torch.float32)
        angles = torch.outer(positions, frequencies.to(positions.device)).repeat(1, 2)
        cos, sin = angles.cos(), angles.sin()
        if self.config.kernel is None:
            sin[:, : size // 2] *= -1
        return torch.cat([cos, sin], dim=-1) * factor


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """In fp32. With the sign in the table, swapping the halves is all that is left to do."""
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), signed_sin).type_as(x)


class FusedRMSNorm(titan.RMSNorm):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(titan.RMSNorm.Config):  # type: ignore[misc]
        kernel: Callable[..., Tensor]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._kernel = partial(config.kernel, epsilon=config.eps)

    def forward(self, input: Tensor) -> Tensor:
        return on_shards(self._kernel, input, self.weight)


class FusedFeedForward(titan.FeedForward):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(titan.FeedForward.Config):  # type: ignore[misc]
        kernel: Callable[..., Tensor]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._kernel = config.kernel

    def forward(self, x: Tensor) -> Any:
        return self.w2(on_shards(self._kernel, self.w1(x), self.w3(x)))
