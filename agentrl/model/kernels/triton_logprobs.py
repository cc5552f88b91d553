"""`target_logprobs` for GPUs. It reads the logits once each way, and makes no fp32 copy of them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from agentrl.model.kernels.triton_layers import in_memory

_BLOCK = 8192


def target_logprobs(
    logits_UV: Tensor, row_T: Tensor, label_T: Tensor, temperature: float
) -> Tensor:
    output: Tensor = _Logprobs.apply(logits_UV, row_T, label_T, temperature)  # type: ignore[no-untyped-call]
    return output


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits_UV: Tensor, row_T: Tensor, label_T: Tensor, temperature: float
    ) -> Tensor:
        (rows, vocabulary), logits_UV = logits_UV.shape, in_memory(logits_UV)
        sums_U4 = logits_UV.new_empty(rows, 4, dtype=torch.float32)
        _sum_rows[(rows,)](logits_UV, sums_U4, 1 / temperature, vocabulary, _BLOCK, num_warps=16)
        ctx.save_for_backward(logits_UV, row_T, label_T, sums_U4)
        ctx.temperature = temperature
        top_T, log_total_T, entropy_T, plain_total_T = sums_U4[row_T].unbind(1)
        below_T = logits_UV[row_T, label_T] - top_T
        return torch.stack(
            [below_T / temperature - log_total_T, entropy_T, below_T - plain_total_T]
        )

    @staticmethod
    def backward(ctx: Any, gradient_3T: Tensor) -> tuple[Tensor, None, None, None]:
        logits_UV, row_T, label_T, sums_U4 = ctx.saved_tensors
        (rows, vocabulary), for_logits = logits_UV.shape, torch.empty_like(logits_UV)
        starts = torch.searchsorted(row_T, torch.arange(rows + 1, device=row_T.device))
        given = in_memory(gradient_3T)[:2].unbind()
        tensors = logits_UV, sums_U4, starts, label_T, *given, for_logits
        _backward[(rows,)](*tensors, 1 / ctx.temperature, vocabulary, _BLOCK, num_warps=16)
        return for_logits, None, None, None


@triton.jit
def _sum_rows(
    logits: tensor, sums: tensor, scale: tensor, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    """A row's top logit, and measured from that its log-sum, entropy and log-sum unscaled."""
    row = tl.program_id(0).to(tl.int64)
    top, total, weighted, plain = -1e30, 0.0, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH, -float("inf"))
        higher = tl.maximum(top, tl.max(values.to(tl.float32)))
        drop, below = top - higher, values.to(tl.float32) - higher
        kept, weights = tl.exp(drop * scale), tl.exp(below * scale)
        weighted = kept * (weighted + total * drop) + tl.sum(
            tl.where(weights > 0, weights * below, 0)
        )
        total = kept * total + tl.sum(weights)
        plain = tl.exp(drop) * plain + tl.sum(tl.exp(below))
        top = higher
    tl.store(sums + 4 * row, top)
    tl.store(sums + 4 * row + 1, tl.log(total))
    tl.store(sums + 4 * row + 2, tl.log(total) - scale * weighted / total)
    tl.store(sums + 4 * row + 3, tl.log(plain))


@triton.jit
def _backward(
    logits: tensor,
    sums: tensor,
    starts: tensor,
    labels: tensor,
    by_logprob: tensor,
    by_entropy: tensor,
    output: tensor,
    scale: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first, stop = tl.load(starts + row), tl.load(starts + row + 1)
    top, log_total = tl.load(sums + 4 * row), tl.load(sums + 4 * row + 1)
    entropy, for_logprobs, for_entropy = tl.load(sums + 4 * row + 2), 0.0, 0.0
    for target in range(first, stop):
        for_logprobs += tl.load(by_logprob + target)
        for_entropy += tl.load(by_entropy + target)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
        logprobs = tl.maximum((values - top) * scale - log_total, -1e4)
        result = -tl.exp(logprobs) * (for_logprobs + for_entropy * (logprobs + entropy))
        # Added before rounding, since for a likely label the two nearly cancel.
        for target in range(first, stop):
            result += tl.where(column == tl.load(labels + target), tl.load(by_logprob + target), 0)
        tl.store(output + row * WIDTH + column, result * scale, column < WIDTH)
