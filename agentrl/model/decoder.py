"""TorchTitan's Qwen3 decoder, configured to be a given Qwen3, Qwen2 or Llama."""

import warnings
import zlib
from typing import Any

import torch
from torch import Tensor

from agentrl.model import titan
from agentrl.model.attention import AttentionInputs, Ints, KeyValueStore, Layout
from agentrl.model.files import ModelFiles, head_size
from agentrl.model.layers import HuggingFaceRoPE, TndAttention
from agentrl.model.weights import load_weights

# Under bf16, Qwen3's query and key norms get bf16 inputs and keep fp32 weights, as intended.
warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")


class Decoder:
    """fp32 weights, with the head apart so that it runs only where it is needed."""

    def __init__(
        self, files: ModelFiles, max_context: int, bf16: bool = False, checkpointing: bool = False
    ) -> None:
        self.config = files.config
        self.compute_dtype = torch.bfloat16 if bf16 else torch.float32
        with torch.device("meta"):
            module = _model_config(files.config, max_context).build()
        if checkpointing:
            titan.FullAC.Config(preserve_rng_state=False).build().apply(module)
        module.to_empty(device="cpu")
        module.init_states()
        module._skip_lm_head = True
        # As in transformers, looking up the padding token gives its embedding no gradient.
        if (pad_id := files.config.pad_token_id) is not None and pad_id < files.config.vocab_size:
            module.tok_embeddings.padding_idx = pad_id
        self.module: torch.nn.Module = module
        self._head: torch.nn.Module = module.lm_head
        load_weights(self.weights(), files.folder)

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """Each parameter once, under TorchTitan's name for it."""
        return {
            name.replace("_checkpoint_wrapped_module.", ""): parameter
            for name, parameter in self.module.named_parameters()
        }

    def checksum(self) -> int:
        total = 0
        for weight in self.weights().values():
            total = zlib.crc32(weight.detach().numpy().data, total)
        return total

    def hidden(self, tokens: Ints, layout: Layout, cache: KeyValueStore | None = None) -> Tensor:
        with self._precision():
            hidden_BTD: Tensor = self.module(
                torch.from_numpy(tokens)[None],
                torch.from_numpy(layout.positions())[None],
                AttentionInputs(layout, cache),
            )
        return hidden_BTD[0]

    def logits(self, hidden_TD: Tensor) -> Tensor:
        with self._precision():
            logits_TV: Tensor = self._head(hidden_TD)
        return logits_TV.float()

    def _precision(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)


def _leave_for_loading(parameter: Tensor) -> None:
    pass


_LOADED = {"weight": _leave_for_loading, "bias": _leave_for_loading}


def _linear(inputs: int, outputs: int, bias: bool = False) -> Any:
    return titan.Linear.Config(
        in_features=inputs, out_features=outputs, bias=bias, param_init=_LOADED
    )


def _norm(source: Any, size: int) -> Any:
    return titan.RMSNorm.Config(normalized_shape=size, eps=source.rms_norm_eps, param_init=_LOADED)


def _model_config(source: Any, max_context: int) -> Any:
    width, vocabulary = source.hidden_size, source.vocab_size
    return titan.Qwen3Model.Config(
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=source.tie_word_embeddings,
        tok_embeddings=titan.Embedding.Config(
            num_embeddings=vocabulary, embedding_dim=width, param_init=_LOADED
        ),
        layers=[_layer_config(source, i, max_context) for i in range(source.num_hidden_layers)],
        norm=_norm(source, width),
        lm_head=_linear(width, vocabulary),
    )


def _layer_config(source: Any, layer: int, max_context: int) -> Any:
    width, inner, head = source.hidden_size, source.intermediate_size, head_size(source)
    heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
    is_qwen2 = source.model_type == "qwen2"
    qkv_bias = is_qwen2 or source.attention_bias
    mlp_bias = source.model_type == "llama" and source.mlp_bias
    return titan.Qwen3TransformerBlock.Config(
        attention_norm=_norm(source, width),
        attention=titan.GQAttention.Config(
            dim=width,
            n_heads=heads,
            n_kv_heads=kv_heads,
            head_dim=head,
            qkv_linear=titan.QKVLinear.Config(
                head_dim=head,
                wq=_linear(width, heads * head, qkv_bias),
                wkv=_linear(width, kv_heads * head, qkv_bias),
            ),
            qk_norm=_norm(source, head) if source.model_type == "qwen3" else None,
            rope=HuggingFaceRoPE.Config(dim=head, max_seq_len=max_context, source=source),
            inner_attention=TndAttention.Config(layer=layer),
            wo=_linear(heads * head, width, qkv_bias and not is_qwen2),
        ),
        ffn_norm=_norm(source, width),
        feed_forward=titan.FeedForward.Config(
            w1=_linear(width, inner, mlp_bias),
            w2=_linear(inner, width, mlp_bias),
            w3=_linear(width, inner, mlp_bias),
        ),
    )
