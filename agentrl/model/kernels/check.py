"""Each kernel, forward and backward, against a plain statement of it in float64 on the CPU."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.errors import RunError, describe
from agentrl.model.attention import Attend, Layout, Segment
from agentrl.model.families import Family
from agentrl.model.kernels import formulas
from agentrl.model.kernels.delta_rule import DeltaRule
from agentrl.model.kernels.experts import ExpertKernels, rows_for_each
from agentrl.model.kernels.selection import Kernels
from agentrl.model.kernels.update_check import adamw_error, pinned_error

_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 5e-2}  # an NPU's fp32 matmul may round
_Function = Callable[..., Tensor]


class Deviation(NamedTuple):
    kernel: str
    """Its key under `trainer.kernels`."""
    is_right: bool
    detail: str


def needs_of(families: Iterable[Family]) -> list[str]:
    """What these models ask of the kernels, beyond the usual."""
    families = list(families)
    needs = {
        "window": any(family.cache.window for family in families),
        "delta_rule": any(family.cache.recurrent_layers for family in families),
        "experts": any(family.experts for family in families),
    }
    return [name for name, is_needed in needs.items() if is_needed]


def require_right_kernels(
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
    shares: bool = True,
    needs: Collection[str] = (),
) -> None:
    findings = check_kernels(kernels, device, dtype, (4, 2, 64), shares, needs)
    if wrong := {each.kernel: each.detail for each in findings if not each.is_right}:
        faults = (f"The {name} kernel is wrong on this machine: {wrong[name]}.\n" for name in wrong)
        keys = " ".join(f"trainer.kernels.{name}=false" for name in wrong)
        raise RunError(f"{''.join(faults)}Run `agentrl doctor`, or go without: {keys}")


def check_kernels(
    kernels: Kernels,
    device: torch.device,
    dtype: torch.dtype,
    heads: tuple[int, int, int],
    shares: bool = True,
    needs: Collection[str] = (),
) -> Iterator[Deviation]:
    """`heads` is the count of query heads, that of key heads, and their size.

    Unless the trainer `shares` prefixes, each row has as many queries as keys.
    """
    query_heads, key_heads, size = heads
    generator = torch.Generator().manual_seed(0)

    def compare(
        name: str, kernel: _Function, plain: _Function, *shapes: Sequence[int]
    ) -> Deviation:
        inputs = [torch.randn(*shape, generator=generator).to(dtype) for shape in shapes]
        expected = _with_gradients(plain, [each.double() for each in inputs])
        try:
            found = _with_gradients(kernel, [each.to(device) for each in inputs])
        except Exception as error:
            return Deviation(name, False, f"it raised {describe(error)}")
        errors = [_relative_error(*pair) for pair in zip(found, expected, strict=True)]
        detail = f"relative error {errors[0]:.0e} forward, {np.max(errors[1:]):.0e} backward"
        return Deviation(name, bool(np.max(errors) <= _TOLERANCES[dtype]), detail)

    # A long row; fewer queries than keys, before and past position 512; and a lone token.
    trunk = np.arange(600)
    branches = [np.r_[trunk[:550], 600:680], np.r_[trunk[:7], 680:700], np.r_[trunk, 700]]
    segments = [Segment(600, trunk), *map(Segment, (80, 20, 1), branches), Segment(1, np.r_[701])]
    if not shares:
        segments = [Segment(len(path), path) for path in np.split(np.arange(702), [600, 680, 701])]
    layout, scale = Layout.of(segments), size**-0.5
    queries, keys = (702, query_heads, size), (702, key_heads, size)
    for window in [None, 30] if "window" in needs else [None]:
        yield compare(
            "attention",
            partial(_attention, kernels.attention, layout.within(window), scale),
            partial(formulas.attention, segments, scale, window),
            queries,
            keys,
            keys,
        )
    if kernels.cudnn is not None and device.type == "cuda":
        plain = partial(formulas.attention, segments, scale, None)
        yield compare(
            "cudnn", partial(_attention, kernels.cudnn, layout, scale), plain, queries, keys, keys
        )
    if "delta_rule" in needs:
        lengths, tokens = [150, 1, 64, 9], (224, key_heads, size)
        yield compare(
            "delta_rule",
            lambda *inputs: _gated(kernels.delta_rule(lengths, device), *inputs),
            partial(_gated, partial(formulas.delta_rule, lengths)),
            *[tokens] * 4,
            (len(lengths), key_heads, size, size),
        )
    if "experts" in needs:
        # Experts 0, 3 and 7 get no row, and expert 5 gets one.
        chosen = torch.tensor([1, 2, 4, 6])[
            torch.rand(301, 4, generator=generator).argsort()[:, :3]
        ]
        chosen[150, 1] = 5
        shapes = (301, 128), (8, 96, 128), (301, 3)
        yield compare(
            "experts",
            partial(_experts, kernels.experts, chosen.to(device)),
            partial(formulas.experts, chosen),
            *shapes,
        )
    if (rms_norm := kernels.rms_norm) is not None:
        yield compare(
            "rms_norm",
            lambda x, weight: rms_norm(x, weight, 0.25),  # large, so that ignoring it shows
            lambda x, weight: weight * x * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt(),
            (1, *queries),
            (size,),
        )
    if (rope := kernels.rope) is not None:
        angles = torch.randn(1, 702, 1, size // 2, generator=generator).repeat(1, 1, 1, 2)
        cos, sin = angles.cos(), angles.sin()
        yield compare(
            "rope",
            lambda x: rope(x, cos.to(device), sin.to(device)),
            lambda x: x * cos + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin,
            (1, *queries),
        )
    if kernels.swiglu is not None:
        shape = (1, 702, 4 * size)
        yield compare("swiglu", kernels.swiglu, lambda a, b: a * a.sigmoid() * b, shape, shape)
    if (logprobs := kernels.logprobs) is not None:
        # Rows with several targets, with the same one twice, and with none.
        targets = torch.tensor([0, 0, 0, 1, 3]), torch.tensor([7, 9000, 7, 0, 9001])
        rows, labels = (each.to(device) for each in targets)
        yield compare(
            "logprobs",
            lambda x: _without_last_gradient(logprobs(4 * x, rows, labels, 0.7)),
            lambda x: _without_last_gradient(formulas.logprobs(4 * x, *targets, 0.7)),
            (4, 9002),
        )
    if device.type != "cpu":
        yield from check_update(kernels, device)


def check_update(kernels: Kernels, device: torch.device) -> Iterator[Deviation]:
    for name, measure, limit in [("adamw", adamw_error, 1e-4), ("pinned_memory", pinned_error, 0)]:
        if getattr(kernels, name):
            try:
                error = measure(device)
            except Exception as raised:
                yield Deviation(name, False, f"it raised {describe(raised)}")
            else:
                yield Deviation(name, error <= limit, f"relative error {error:.0e}")


def _without_last_gradient(rows: Tensor) -> Tensor:
    return torch.cat([rows[:-1], rows[-1:].detach()])


def _attention(
    kernel: Callable[..., Attend], layout: Layout, scale: float, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    return kernel(layout, q.device)(q, k, v, scale)


def _experts(
    kernels: ExpertKernels, chosen: Tensor, x: Tensor, stack: Tensor, weights: Tensor
) -> Tensor:
    """Sorted twice, as under expert parallelism: first backwards, and then by expert."""
    multiply = kernels.matmul(rows_for_each(len(stack), chosen))
    owners = chosen.flatten().float().sort(descending=True).values.long()

    def experts(rows: Tensor) -> Tensor:
        rows, restore = kernels.permute(rows, owners[:, None])
        return restore(multiply(rows, stack), None)

    return kernels.run(x, len(stack) - chosen, weights, experts)


def _gated(
    rule: DeltaRule, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, first: Tensor
) -> Tensor:
    """The outputs and the last states as one, with gates in their usual ranges."""
    wide = torch.promote_types(q.dtype, torch.float32)
    decay, rate = (part.sum(2).sigmoid() for part in (0.2 * gates.to(wide)).chunk(2, dim=2))
    output, last = rule(q, k, v, -0.1 * decay, rate, first.to(wide))
    return torch.cat([output.to(wide) * q.shape[2] ** 0.5, last.transpose(1, 2).flatten(0, 1)])


def _with_gradients(function: _Function, inputs: list[Tensor]) -> list[Tensor]:
    inputs = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        output = function(*inputs)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        gradients = torch.autograd.grad(output, inputs, weights.to(output))
    return [each.detach().cpu().double() for each in (output, *gradients)]


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst token, so that a fault at a few positions is not averaged away."""
    if found.shape != expected.shape:
        return np.inf
    differences, sizes = (found - expected).norm(dim=-1), expected.norm(dim=-1)
    return float((differences / sizes.clamp(min=sizes.mean())).max())
