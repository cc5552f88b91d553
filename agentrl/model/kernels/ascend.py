"""Ascend's fused operators, behind the same signatures as the plain ones."""

import importlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from agentrl.model.attention import Layout
from agentrl.model.kernels.experts import Multiply, Restore

# The most that one call of the fused attention takes.
MAX_SEGMENTS = 1024
_MAX_TOKENS = 10**6
_BOTTOM_RIGHT_CAUSAL, _BOTTOM_RIGHT_BAND = 3, 4
# What a grouped matmul cuts into groups: the left matrix's rows, or the axis that is summed over.
_BY_ROWS, _BY_SUMMED_AXIS = {"group_type": 0, "split_item": 2}, {"group_type": 2, "split_item": 3}


def _operators() -> Any:
    return importlib.import_module("torch_npu")


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """Always this size, whatever the lengths. Without it the operator is not causal."""
    with torch.inference_mode(False):  # the engine may ask first, and a backward pass keeps it
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


class AscendAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._gather = torch.as_tensor(layout.gather, device=device)
        self._mask = _compressed_mask(device)
        self._calls = list(_ends_for_each_call(layout))
        self._mode = {"sparse_mode": _BOTTOM_RIGHT_CAUSAL}
        if layout.window is not None:
            band = {"pre_tockens": layout.window - 1, "next_tockens": 0}
            self._mode = {"sparse_mode": _BOTTOM_RIGHT_BAND, **band}

    def __call__(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float) -> Tensor:
        keys = [k_ends[-1] for _, k_ends in self._calls]
        inputs = zip(
            self._calls,
            q_TNH.contiguous().split([q_ends[-1] for q_ends, _ in self._calls]),
            k_TNH.index_select(0, self._gather).split(keys),
            v_TNH.index_select(0, self._gather).split(keys),
            strict=True,
        )
        outputs = [
            _operators().npu_fusion_attention(
                q,
                k,
                v,
                q.shape[1],
                "TND",
                atten_mask=self._mask,
                scale=scale,
                actual_seq_qlen=q_ends,
                actual_seq_kvlen=k_ends,
                **self._mode,
            )[0]
            for (q_ends, k_ends), q, k, v in inputs
        ]
        return torch.cat(outputs)


def _ends_for_each_call(layout: Layout) -> Iterator[tuple[list[int], list[int]]]:
    """Cumulative ends without a leading 0, in runs of segments that one call can take."""
    cu_q, cu_k = layout.cu_q, layout.cu_k
    first, count = 0, len(cu_q) - 1
    for stop in range(1, count + 1):
        is_full = stop - first == MAX_SEGMENTS
        if stop == count or is_full or cu_k[stop + 1] - cu_k[first] > _MAX_TOKENS:
            yield (
                [end - cu_q[first] for end in cu_q[first + 1 : stop + 1]],
                [end - cu_k[first] for end in cu_k[first + 1 : stop + 1]],
            )
            first = stop


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    output: Tensor = _operators().npu_rms_norm(x, weight.to(x.dtype), epsilon)[0]
    return output


def rope(x_BLNH: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # In fp32, as TorchTitan's own: bf16 cosines would move far positions.
    inputs = x_BLNH.float(), cos.contiguous(), sin.contiguous()
    output: Tensor = _operators().npu_rotary_mul(*inputs, rotary_mode="half")
    return output.type_as(x_BLNH)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    output: Tensor = _operators().npu_swiglu(torch.cat([gate, up], dim=-1), dim=-1)
    return output


def permute(x_TD: Tensor, chosen_TK: Tensor) -> tuple[Tensor, Restore]:
    x_RD, places_R = _operators().npu_moe_token_permute(x_TD, chosen_TK.int())

    def restore(y_RD: Tensor, weights_TK: Tensor | None) -> Tensor:
        probs = None if weights_TK is None else weights_TK.type_as(y_RD)
        output: Tensor = _operators().npu_moe_token_unpermute(y_RD, places_R, probs)
        return output

    return x_RD, restore


def grouped_matmul(counts_E: Tensor) -> Multiply:
    ends_E = counts_E.cumsum(0)  # it takes counts too, but not of a lone expert
    return lambda x_RD, stack_EFD: _grouped_matmul(x_RD, stack_EFD.type_as(x_RD), ends_E)


def _in_groups(left: Tensor, right: Tensor, ends_E: Tensor, cut: dict[str, int]) -> Tensor:
    outputs: list[Tensor] = _operators().npu_grouped_matmul(
        [left], [right], group_list=ends_E, group_list_type=0, **cut
    )
    return outputs[0]


class _GroupedMatmul(torch.autograd.Function):
    """torch_npu has no derivative for it."""

    @staticmethod
    def forward(ctx: Any, x_RD: Tensor, stack_EFD: Tensor, ends_E: Tensor) -> Tensor:
        x_RD = x_RD.contiguous()
        ctx.save_for_backward(x_RD, stack_EFD, ends_E)
        return _in_groups(x_RD, stack_EFD.mT, ends_E, _BY_ROWS)

    @staticmethod
    def backward(ctx: Any, gradient_RF: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x_RD, stack_EFD, ends_E), (for_x, for_stack, _) = ctx.saved_tensors, ctx.needs_input_grad
        gradient_RF = gradient_RF.contiguous()
        return (
            _in_groups(gradient_RF, stack_EFD, ends_E, _BY_ROWS) if for_x else None,
            _in_groups(gradient_RF.T, x_RD, ends_E, _BY_SUMMED_AXIS) if for_stack else None,
            None,
        )


_grouped_matmul: Callable[[Tensor, Tensor, Tensor], Tensor] = _GroupedMatmul.apply
