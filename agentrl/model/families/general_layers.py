"""What is put into a transformers module so that it trains on prefix trees."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface

from agentrl.config.training import LoraConfig, Projection
from agentrl.errors import InputError
from agentrl.model.kernels.cpu import linear
from agentrl.model.kernels.experts import ExpertKernels, rows_for_each
from agentrl.model.mixing import Mixing, Read

_QKV = ("q_proj", "k_proj", "v_proj")
# The targets that a projection under another name does the work of.
_STANDS_FOR = {
    "qkv_proj": _QKV,
    "in_proj_qkv": _QKV,
    "in_proj_z": ("o_proj",),
    **dict.fromkeys(["out_proj", "dense"], ("o_proj",)),
    "q_a_proj": ("q_proj",),
    "q_b_proj": ("q_proj",),
    "kv_a_proj_with_mqa": ("k_proj",),
    "kv_b_proj": ("k_proj",),
    "gate_up_proj": ("gate_proj", "up_proj"),
    **dict.fromkeys(["c_fc", "fc1"], ("up_proj",)),
    **dict.fromkeys(["c_proj", "fc2"], ("down_proj",)),
}
_NEVER_ADAPTED = re.compile(r"expert|router|\.(gate|in_proj_[ab])$")


class Network(nn.Module):
    """Its head is read within the forward pass, the only time that FSDP has the weights whole."""

    def __init__(self, plain: Any, is_tied: bool, value_head: bool, experts: ExpertKernels) -> None:
        super().__init__()
        self.model, self._is_tied = plain.model, is_tied and not value_head
        self.lm_head = _Head(plain.lm_head, plain.config, value_head)
        self.model.config._attn_implementation = "agentrl"
        self._tie()
        self.eval()  # dropout would make the trained policy differ from the sampled one
        for part in self.model.modules():
            if type(part) is nn.Linear:
                part.__class__ = _Linear
            elif has_experts(part):
                part.forward = partial(_run_experts, part, experts)
            elif hasattr(part, "e_score_correction_bias") and hasattr(part, "weight"):
                part.forward = partial(_without_autocast, part.forward)  # this router asks for fp32

    def forward(self, tokens: Tensor, positions: Tensor, mixing: Mixing, read: Read) -> Any:
        output = self.model(tokens, position_ids=positions, use_cache=False, mixing=mixing)
        return self.lm_head(output.last_hidden_state, read)

    def initialize(self, device: torch.device) -> None:
        self._tie()
        for part in self.model.modules():
            if part._non_persistent_buffers_set:
                # transformers computes them as it initializes a module. Its weights are left out.
                weights = part._parameters
                part._parameters = {
                    n: torch.empty(w.shape, device="meta") for n, w in weights.items()
                }
                self.model._init_weights(part)
                part._parameters = weights
            part._buffers = {n: b if b is None else b.to(device) for n, b in part._buffers.items()}
            if getattr(part, "rope_type", None) in ("dynamic", "longrope"):
                part.rope_type = "default"  # or a batch's longest row would move the others

    def _tie(self) -> None:
        if self._is_tied:
            self.lm_head.weight = self.model.get_input_embeddings().weight


class _Head(nn.Module):
    def __init__(self, plain: nn.Linear, config: Any, gives_values: bool) -> None:
        super().__init__()
        self.weight = (
            nn.Parameter(torch.empty(1, plain.in_features)) if gives_values else plain.weight
        )
        self.bias = None if gives_values else plain.bias
        fields = {} if gives_values else config.to_dict()
        self._scale = (fields.get("logit_scale") or 1) / (fields.get("logits_scaling") or 1)
        self._cap = fields.get("final_logit_softcapping")

    def forward(self, hidden_BTD: Tensor, read: Read) -> Tensor:
        return read(hidden_BTD[0], partial(self._project, self.weight, self.bias))

    def project(self, hidden_TD: Tensor) -> Tensor:
        return self._project(self.weight, self.bias, hidden_TD)

    def _project(self, weight: Tensor, bias: Tensor | None, hidden_TD: Tensor) -> Tensor:
        logits_TV = linear(hidden_TD, weight, bias).float().contiguous()
        if self._scale != 1:
            logits_TV = logits_TV * self._scale
        return (logits_TV / self._cap).tanh() * self._cap if self._cap else logits_TV


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _AdaptedLinear(_Linear):
    """Under the names that TorchTitan's adapters have."""

    lora_a: nn.Linear
    lora_b: nn.Linear
    _lora_scaling: float

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self._lora_scaling * self.lora_b(self.lora_a(input))
        return super().forward(input) + output


def adapt(network: Network, lora: LoraConfig) -> None:
    network.requires_grad_(False)
    unmatched = set(lora.targets)
    wants_all = unmatched == set(get_args(Projection))
    for name, part in list(network.model.layers.named_modules()):
        own = name.rpartition(".")[2]
        targets = set(lora.targets).intersection(_STANDS_FOR.get(own, [own]))
        if isinstance(part, _Linear) and (wants_all or targets) and not _NEVER_ADAPTED.search(name):
            unmatched -= targets
            part.__class__ = _AdaptedLinear
            part.lora_a = _Linear(part.in_features, lora.rank, bias=False)
            part.lora_b = _Linear(lora.rank, part.out_features, bias=False)
            vars(part)["_lora_scaling"] = lora.scale
    if unmatched and not wants_all:
        raise InputError(f"trainer.lora.targets: this model has no {min(unmatched)} to adapt.")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    module: Any,
    q_BNTH: Tensor,
    k_BNTH: Tensor,
    v_BNTH: Tensor,
    mask: object,
    *,
    mixing: Mixing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    for option, name in {"s_aux": "attention sinks", "softcap": "capped attention scores"}.items():
        if options.get(option) is not None:
            raise NotImplementedError(f"it has {name}")
    dtype, size, value_size = v_BNTH.dtype, q_BNTH.shape[-1], v_BNTH.shape[-1]
    q_TNH, k_TNH, v_TNH = (each[0].transpose(0, 1).to(dtype) for each in (q_BNTH, k_BNTH, v_BNTH))
    if value_size != size:  # latent attention's values are narrower, and no fused kernel takes that
        v_TNH = pad(v_TNH, (0, size - value_size))
    scale = size**-0.5 if scaling is None else scaling
    output_TNH = mixing.attend(module.layer_idx, q_TNH, k_TNH, v_TNH, scale, sliding_window)
    return (output_TNH if value_size == size else output_TNH[..., :value_size])[None], None


AttentionInterface.register("agentrl", _attend)


def _without_autocast(forward: Callable[..., Any], x: Tensor) -> Any:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x)


def has_experts(part: Any) -> bool:
    """As a stack of gated feed-forward layers without biases."""
    if not hasattr(part, "_apply_gate") or getattr(part, "is_transposed", False):
        return False
    names = {name for name, _ in part.named_parameters(recurse=False)}
    return names == {"gate_up_proj", "down_proj"}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_experts(
    experts: Any, kernels: ExpertKernels, x_TD: Tensor, chosen_TK: Tensor, weights_TK: Tensor
) -> Tensor:
    """transformers' own loop makes a gradient of the whole stack for each expert."""
    multiply = kernels.matmul(rows_for_each(len(experts.down_proj), chosen_TK))

    def run(x_RD: Tensor) -> Tensor:
        inner_RF = experts._apply_gate(multiply(x_RD, experts.gate_up_proj))
        return multiply(inner_RF, experts.down_proj)

    return kernels.run(x_TD, chosen_TK, weights_TK, run)
