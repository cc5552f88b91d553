"""CPU kernels for torch_npu's operators. All else about a call is the real wheel's: its schema, its
argument checks, its shape function and its derivative formula.

The assertions are the rules in Ascend's documentation, which only a device would enforce.
"""

import inspect
from collections import Counter

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import DefaultDeviceType
from torch_npu.op_plugin.meta import _meta_registrations
from varlen_formula import attention, attention_gradients

from agentrl.model.kernels.selection import kernels_for
from agentrl.trainer import rank

# Each of these would start the device: one to word a warning, one to save its random state.
_meta_registrations._npu_fusion_attention_warning_printed = True
DefaultDeviceType.set_device_type("cpu")

FORWARD = {
    "attention": "npu_fusion_attention",
    "rms_norm": "npu_rms_norm",
    "rope": "npu_rotary_mul",
    "swiglu": "npu_swiglu",
}
EXPERTS = {
    "npu_grouped_matmul",
    "npu_moe_token_permute",
    "npu_moe_token_permute_grad_v2",
    "_npu_moe_token_unpermute",
    "npu_moe_token_unpermute_grad_v2",
}
calls = Counter()
_registry = torch.library.Library("npu", "IMPL")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_COMPRESSED_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def use_in_ranks():
    """From now on, a CPU rank in this process takes Ascend's kernels."""
    rank.kernels_for = lambda _, *choices: kernels_for("npu", *choices)


def take_calls():
    taken = dict(calls)
    calls.clear()
    return taken


def _kernel(formula):
    """It gets the arguments that it names, and gives the operator's first outputs. Every other
    argument must be left at its default, unless the formula takes `**rest`."""
    name, wanted = formula.__name__, inspect.getfullargspec(formula)
    operator = getattr(torch.ops.npu, name).default
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}

    def run(*positional, **named):
        calls[name] += 1
        given = defaults | dict(zip(defaults, positional, strict=False)) | named
        shapes = operator(**tree_map_only(torch.Tensor, lambda each: each.to("meta"), given))
        own = {key: given.pop(key) for key in wanted.args}
        assert wanted.varkw or all(value == defaults[key] for key, value in given.items()), given
        outputs = list(shapes) if isinstance(shapes, tuple | list) else [shapes]
        outputs = tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), outputs)
        for output, result in zip(outputs, formula(**own), strict=False):
            if output is not None:
                assert output.shape == result.shape, name
                output.copy_(result)
        return type(shapes)(outputs) if isinstance(shapes, tuple | list) else outputs[0]

    _registry.impl(name, run, "CPU")
    _take_derivative(name)
    return formula


def _take_derivative(name):
    """The wheel registers them for the NPU alone."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{name}", "AutogradPrivateUse1"):
        derivative = torch.library.get_kernel(f"npu::{name}", "AutogradPrivateUse1")
        _registry.impl(name, derivative.call_boxed, "AutogradCPU", with_keyset=True)


def _corner(atten_mask, sparse_mode, pre_tockens, next_tockens):
    if atten_mask is None:  # then nothing is masked, whatever the mode
        return None
    assert atten_mask.dtype == torch.bool and torch.equal(atten_mask, _COMPRESSED_MASK)
    if sparse_mode == 4:
        assert next_tockens == 0
        return pre_tockens
    return {2: "top left", 3: "bottom right"}[sparse_mode]


@_kernel
def npu_fusion_attention(
    query, key, value, head_num, input_layout, atten_mask, scale, sparse_mode,
    pre_tockens, next_tockens, actual_seq_qlen, actual_seq_kvlen,
):  # fmt: skip
    assert input_layout == "TND" and query.ndim == key.ndim == 3 and key.shape == value.shape
    assert query.dtype == key.dtype == value.dtype and query.dtype in _FLOATS
    assert head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 768 and max(len(query), len(key)) <= 10**6
    ends = actual_seq_qlen, actual_seq_kvlen
    for own, tensor in zip(ends, (query, key), strict=True):
        assert own[0] > 0 and own == sorted(own) and own[-1] == len(tensor) and len(own) <= 1024
    return [
        attention(
            query,
            key,
            value,
            ends,
            scale,
            _corner(atten_mask, sparse_mode, pre_tockens, next_tockens),
        )
    ]


@_kernel
def npu_fusion_attention_grad(
    query, key, value, dy, atten_mask, scale_value, sparse_mode,
    pre_tockens, next_tockens, actual_seq_qlen, actual_seq_kvlen, **rest,
):  # fmt: skip
    assert dy.dtype == query.dtype
    ends, corner = (
        (actual_seq_qlen, actual_seq_kvlen),
        _corner(atten_mask, sparse_mode, pre_tockens, next_tockens),
    )
    return attention_gradients(dy, query, key, value, ends, scale_value, corner)


@_kernel
def npu_rms_norm(input, gamma, epsilon):
    assert input.dtype == gamma.dtype in _FLOATS and gamma.shape == input.shape[-gamma.ndim :]
    rstd = (input.float().square().mean(-1, keepdim=True) + epsilon) ** -0.5
    return input * rstd * gamma, rstd


@_kernel
def npu_rms_norm_backward(dy, input, gamma, rstd):
    unit, by_unit = input * rstd, dy.float() * gamma
    along = (by_unit * unit).mean(-1, keepdim=True)
    return (by_unit - along * unit) * rstd, (dy * unit).flatten(0, -2).sum(0)


def _quarter_turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


@_kernel
def npu_rotary_mul(input, r1, r2, rotary_mode):
    assert rotary_mode == "half" and input.dtype == r1.dtype == r2.dtype
    assert input.ndim == r1.ndim == 4 and r1.shape == r2.shape
    assert r1.shape[-1] == input.shape[-1] < 896 and input.shape[-1] % 2 == 0
    return [input * r1 + _quarter_turn(input) * r2]


@_kernel
def npu_rotary_mul_backward(grad, input, r1, r2, rotary_mode):
    assert rotary_mode == "half" and not (r1.requires_grad or r2.requires_grad)
    return [grad * r1 - _quarter_turn(grad * r2)]


@_kernel
def npu_swiglu(input, dim):
    assert input.is_contiguous() and input.shape[dim] % 2 == 0
    gate, up = input.float().chunk(2, dim)
    return [gate * gate.sigmoid() * up]


@_kernel
def npu_swiglu_backward(grad_output, input, dim):
    gate, up = input.float().chunk(2, dim)
    opened = gate.sigmoid()
    by_gate = grad_output * up * opened * (1 + gate * (1 - opened))
    return [torch.cat([by_gate, grad_output * gate * opened], dim)]


@_kernel
def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type):
    (left,), (right,), counts = x, weight, np.diff(group_list.tolist(), prepend=0).tolist()
    assert left.dtype == right.dtype in _FLOATS and left.ndim == 2 and split_item in (2, 3)
    assert group_list.dtype == torch.int64 and group_list_type == 0 and len(counts) <= 1024
    assert left.numel()
    if group_type == 0:  # only the weights may be transposed
        assert left.is_contiguous() and (right.is_contiguous() or right.mT.is_contiguous())
        return [torch.cat([a @ b for a, b in zip(left.split(counts), right, strict=True)])]
    assert group_type == 2 and left.T.is_contiguous() and right.is_contiguous()
    pairs = zip(left.split(counts, dim=1), right.split(counts), strict=True)
    return [torch.stack([a @ b for a, b in pairs])]


@_kernel
def npu_moe_token_permute(tokens, indices):
    assert tokens.dtype in _FLOATS and indices.dtype in (torch.int32, torch.int64)
    assert len(tokens) == len(indices) and indices.shape[1] <= 512 and indices.min() >= 0
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1]], order.argsort()


@_kernel
def npu_moe_token_permute_grad_v2(grad_permuted_tokens, sorted_indices, num_topK, **rest):
    return [grad_permuted_tokens[sorted_indices].unflatten(0, (-1, num_topK)).sum(1)]


@_kernel
def _npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    assert sorted_indices.dtype == torch.int32 and len(sorted_indices) == len(permuted_tokens) > 0
    rows = permuted_tokens[sorted_indices].float()
    if probs is not None:
        assert probs.dtype == permuted_tokens.dtype
        rows = (rows.unflatten(0, probs.shape) * probs[..., None]).sum(1)
    return rows, permuted_tokens


_take_derivative("npu_moe_token_unpermute")


@_kernel
def npu_moe_token_unpermute_grad_v2(
    grad_unpermuted_tokens, sorted_indices, probs, permuted_tokens, **rest
):
    by_token, order = grad_unpermuted_tokens.float(), sorted_indices.argsort()
    if probs is None:
        return [by_token[order]]
    rows = permuted_tokens[sorted_indices].unflatten(0, probs.shape)
    by_rows = (by_token[:, None] * probs[..., None]).flatten(0, 1)[order]
    return by_rows, (rows * by_token[:, None]).sum(2)
