"""Qwen3.5, dense and MoE: the general route, with its Gated DeltaNet layers run on prefix trees.

Shapes are of T tokens, K key heads, G value heads for each of those, C the channels of a key head
with its value heads, and W the convolution's width.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from agentrl.errors import InputError
from agentrl.model.families.family import CacheShape, StateShape
from agentrl.model.families.general import TransformersFamily
from agentrl.model.mixing import Mixing


class Qwen35Family(TransformersFamily):
    layer_types = ("full_attention", "linear_attention")
    served_in_fp32 = (".A_log",)  # a recurrent layer's rate of decay

    @property
    def cache(self) -> CacheShape:
        config = self.config
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * sizes[0] + values // keys * sizes[1]
        shape = StateShape((config.linear_conv_kernel_dim - 1, keys, channels), (values, *sizes))
        kinds = list(enumerate(config.layer_types))
        return CacheShape(
            [number for number, kind in kinds if kind == "full_attention"],
            recurrent_layers={number: shape for number, kind in kinds if kind != "full_attention"},
        )

    def replace_layers(self, body: Any) -> None:
        for number in self.cache.recurrent_layers:
            body.layers[number] = _DeltaLayer(body.layers[number], number)

    def vllm_flags(self) -> dict[str, Any]:
        if self.source is self.config:
            raise InputError(
                f"model.path: vLLM 0.23 cannot serve a {self.source.model_type}. Use the model as "
                "it was released, with its vision tower, or engine.kind=embedded."
            )
        return super().vllm_flags() | {"mamba_cache_mode": "align"}  # its one way to cache prefixes


class _DeltaLayer(nn.Module):
    """With the modules of transformers' layer, under the same names."""

    def __init__(self, plain: Any, number: int) -> None:
        super().__init__()
        self._number, self.linear_attn, self.mlp = number, plain.linear_attn, plain.mlp
        self.input_layernorm = plain.input_layernorm
        self.post_attention_layernorm = plain.post_attention_layernorm

    def forward(self, x_BTD: Tensor, *, mixing: Mixing, **_: object) -> Any:
        x_BTD = x_BTD + self._mixed(self.input_layernorm(x_BTD)[0], mixing)
        return x_BTD + self.mlp(self.post_attention_layernorm(x_BTD))

    def _mixed(self, x_TD: Tensor, mixing: Mixing) -> Any:
        net = self.linear_attn

        def by_head(channels: Tensor) -> Tensor:
            parts = channels.split([net.key_dim, net.key_dim, net.value_dim], dim=1)
            return torch.cat([part.unflatten(1, (net.num_k_heads, -1)) for part in parts], dim=2)

        decay = -net.A_log.float().exp() * softplus(net.in_proj_a(x_TD).float() + net.dt_bias)
        gates_TKG2 = torch.stack([decay, net.in_proj_b(x_TD).float().sigmoid()], dim=-1)
        output = mixing.gated_delta(
            self._number,
            by_head(net.in_proj_qkv(x_TD)),
            by_head(net.conv1d.weight[:, 0].T),
            gates_TKG2.unflatten(1, (net.num_k_heads, -1)),
            net.head_k_dim,
        )
        heads, gate = (each.reshape(-1, net.head_v_dim) for each in (output, net.in_proj_z(x_TD)))
        return net.out_proj(net.norm(heads, gate).view(len(x_TD), -1))
