"""TorchTitan's Qwen3, configured to be a given Qwen3, Qwen3-MoE, Qwen2 or Llama."""

from typing import Any

from torch import Tensor

from agentrl.model import titan
from agentrl.model.families import native_experts, native_layers
from agentrl.model.families.family import Family
from agentrl.model.kernels.selection import Kernels


def _leave_for_loading(parameter: Tensor) -> None:
    pass


_LOADED = dict.fromkeys(("weight", "bias", "w1_EFD", "w2_EDF", "w3_EFD"), _leave_for_loading)


class Architecture:
    def __init__(self, family: Family, max_context: int, kernels: Kernels) -> None:
        self._source, self._max_context, self._kernels = family.config, max_context, kernels
        self._experts, self._head_size = family.experts, family.heads.size

    def model(self, value_head: bool = False) -> Any:
        source, width = self._source, self._source.hidden_size
        return native_layers.Model.Config(
            dim=width,
            vocab_size=source.vocab_size,
            enable_weight_tying=source.tie_word_embeddings and not value_head,
            tok_embeddings=titan.Embedding.Config(
                num_embeddings=source.vocab_size, embedding_dim=width, param_init=_LOADED
            ),
            layers=[self._layer(number) for number in range(source.num_hidden_layers)],
            norm=self._norm(width),
            lm_head=native_layers.Head.Config(
                in_features=width,
                out_features=1 if value_head else source.vocab_size,
                param_init=_LOADED,
            ),
        )

    def _layer(self, number: int) -> Any:
        source = self._source
        is_sparse = (
            self._experts > 0
            and number not in source.mlp_only_layers
            and (number + 1) % source.decoder_sparse_step == 0
        )
        return titan.Qwen3TransformerBlock.Config(
            attention_norm=self._norm(source.hidden_size),
            attention=self._attention(number),
            ffn_norm=self._norm(source.hidden_size),
            feed_forward=None if is_sparse else self._feed_forward(),
            moe=self._mixture() if is_sparse else None,
        )

    def _attention(self, layer: int) -> Any:
        source, width, head = self._source, self._source.hidden_size, self._head_size
        heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
        is_qwen2 = source.model_type == "qwen2"
        qkv_bias = is_qwen2 or source.attention_bias
        return titan.GQAttention.Config(
            dim=width,
            n_heads=heads,
            n_kv_heads=kv_heads,
            head_dim=head,
            qkv_linear=titan.QKVLinear.Config(
                head_dim=head,
                wq=_linear(width, heads * head, qkv_bias),
                wkv=_linear(width, kv_heads * head, qkv_bias),
            ),
            qk_norm=self._norm(head) if source.model_type.startswith("qwen3") else None,
            rope=native_layers.HuggingFaceRoPE.Config(
                dim=head, max_seq_len=self._max_context, source=source, kernel=self._kernels.rope
            ),
            inner_attention=native_layers.TndAttention.Config(layer=layer),
            wo=_linear(heads * head, width, qkv_bias and not is_qwen2),
        )

    def _feed_forward(self) -> Any:
        width, inner = self._source.hidden_size, self._source.intermediate_size
        bias = self._source.model_type == "llama" and self._source.mlp_bias
        parts = {
            "w1": _linear(width, inner, bias),
            "w2": _linear(inner, width, bias),
            "w3": _linear(width, inner, bias),
        }
        if self._kernels.swiglu is None:
            return titan.FeedForward.Config(**parts)
        return native_layers.FusedFeedForward.Config(**parts, kernel=self._kernels.swiglu)

    def _mixture(self) -> Any:
        source, width, experts = self._source, self._source.hidden_size, self._experts
        choice = {"num_experts": experts, "top_k": source.num_experts_per_tok}
        return titan.MoE.Config(
            num_experts=experts,
            load_balance_coeff=None,
            router=titan.TokenChoiceTopKRouter.Config(
                **choice,
                gate=_linear(width, experts),
                score_func="softmax",
                route_norm=source.norm_topk_prob,
            ),
            routed_experts=native_experts.RoutedExperts.Config(
                inner_experts=native_experts.Experts.Config(
                    dim=width,
                    hidden_dim=source.moe_intermediate_size,
                    num_experts=experts,
                    param_init=_LOADED,
                    kernels=self._kernels.experts,
                    swiglu=self._kernels.swiglu,
                ),
                token_dispatcher=titan.AllToAllTokenDispatcher.Config(**choice),
            ),
        )

    def _norm(self, size: int) -> Any:
        fields = {"normalized_shape": size, "eps": self._source.rms_norm_eps, "param_init": _LOADED}
        if self._kernels.rms_norm is None:
            return titan.RMSNorm.Config(**fields)
        return native_layers.FusedRMSNorm.Config(**fields, kernel=self._kernels.rms_norm)


def _linear(inputs: int, outputs: int, bias: bool = False) -> Any:
    return native_layers.Linear.Config(
        in_features=inputs, out_features=outputs, bias=bias, param_init=_LOADED
    )
