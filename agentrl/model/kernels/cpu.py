"""What makes fp32 fast on a CPU, where plain torch falls short."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEW_ROWS = range(4, 64)


def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


# torch multiplies fp32 with MKL, which takes slower code on AMD. On Intel, oneDNN gains nothing.
_USES_ONEDNN = _is_amd() and torch.backends.mkldnn.is_available()
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
if _USES_ONEDNN:
    # oneDNN and torch each keep a kernel for the last 1,024 shapes, up to 700 MB in all. A pass
    # needs about a dozen, and the next micro-batch has other lengths. Both read this on first use.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_plain(x):
        return functional.linear(x, weight, bias)
    # With the few rows of a decoding step, it is up to twice as fast if the weights come first.
    is_decoding = not torch.is_grad_enabled() and x.numel() // x.shape[-1] in _FEW_ROWS
    if not (is_decoding or _USES_ONEDNN):
        return functional.linear(x, weight, bias)
    rows = x.flatten(0, -2)
    if not is_decoding:
        output = _OneDnnLinear.apply(rows, weight)  # type: ignore[no-untyped-call]
    elif _USES_ONEDNN:
        output = _onednn_linear(weight, rows).t()
    else:
        output = weight.mm(rows.t().contiguous()).t()
    shaped: Tensor = output.view(*x.shape[:-1], -1)
    return shaped if bias is None else shaped + bias


def _is_plain(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def _onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    # Weights that are neither by rows nor by columns would get its slow reference code.
    dense = weight if weight.t().is_contiguous() else weight.contiguous()
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, dense, None, "none", [], "")
    return output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _onednn_linear(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), (for_rows, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _onednn_linear(gradient, weight.t()) if for_rows else None,
            _weight_gradient(gradient, rows) if for_weight else None,
        )


def _weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """oneDNN first copies the transpose. That pays with AVX-512, which MKL leaves unused."""
    return _onednn_linear(gradient.t(), rows.t()) if _HAS_AVX512 else gradient.t().mm(rows)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """torch has no fused one for CPUs: its own makes three times the passes over memory."""
    if not torch.is_grad_enabled():
        return torch.rms_norm(x, weight.shape, weight, epsilon)
    output: Tensor = _RmsNorm.apply(x.contiguous(), weight, epsilon)  # type: ignore[no-untyped-call]
    return output


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square()
        factor: Tensor = (squares / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, factor)
        return (x * factor).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, factor = ctx.saved_tensors
        # LayerNorm's fused backward, told that the mean was 0, differs by the mean's own gradient.
        wanted = [True, ctx.needs_input_grad[1], False]
        for_x, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(factor), factor, weight, None, wanted
        )
        return for_x.add_((gradient @ weight)[..., None] * factor / len(weight)), for_weight, None
