"""The two layers that replace TorchTitan's own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from agentrl.model import titan
from agentrl.model.attention import AttentionInputs


class TndAttention(titan.Module):  # type: ignore[misc]
    """The seam through which both training and sampling attend."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.Module.Config):  # type: ignore[misc]
        layer: int

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.layer = config.layer

    # TorchTitan's sharding rules refer to these arguments by name.
    def forward(
        self,
        q_BLNH: Tensor,
        k_BLNH: Tensor,
        v_BLNH: Tensor,
        *,
        attention_masks: AttentionInputs,
        scale: float | None,
        **_: object,
    ) -> Tensor:
        k_TNH, v_TNH = k_BLNH[0], v_BLNH[0]
        if attention_masks.cache is not None:
            k_TNH, v_TNH = attention_masks.cache(self.layer, k_TNH, v_TNH)
        return attention_masks.layout.attend(q_BLNH[0], k_TNH, v_TNH, scale)[None]


class HuggingFaceRoPE(titan.CosSinRoPE):  # type: ignore[misc]
    """Takes its frequencies from transformers: the stock class lacks llama3 and YaRN's factor."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.CosSinRoPE.Config):  # type: ignore[misc]
        source: Any

    def _precompute_cache(self) -> Tensor:
        source, size = self.config.source, self.config.dim
        rope = source.rope_parameters
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, factor = 1.0 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](source)
        positions = torch.arange(self.config.max_seq_len, dtype=torch.float32)
        angles = torch.outer(positions, frequencies).repeat(1, 2)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * factor
