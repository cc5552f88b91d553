"""From logits to tokens (B sequences, V vocabulary). The filters apply in vLLM's order."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from agentrl.engines.protocol import Sampling


def distribution(logits_BV: Tensor, sampling: Sampling, seen: Sequence[Sequence[int]]) -> Tensor:
    """The probabilities to draw from, up to a factor. `seen` is each sequence's ids so far."""
    if sampling.repetition_penalty != 1:
        logits_BV = logits_BV.clone()
        for logits_V, ids in zip(logits_BV, seen, strict=True):
            index = torch.tensor(ids, device=logits_V.device)
            old, penalty = logits_V[index], sampling.repetition_penalty
            logits_V[index] = torch.where(old > 0, old / penalty, old * penalty)
    if sampling.temperature == 0:
        return torch.zeros_like(logits_BV).scatter_(1, logits_BV.argmax(1, keepdim=True), 1.0)
    probs_BV = (
        logits_BV if sampling.temperature == 1 else logits_BV / sampling.temperature
    ).softmax(1)
    if sampling.min_p:
        probs_BV *= probs_BV >= sampling.min_p * probs_BV.amax(1, keepdim=True)
    if sampling.top_k is None and sampling.top_p == 1:
        return probs_BV
    vocabulary = probs_BV.shape[1]
    top_BK, index_BK = probs_BV.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        top_BK *= top_BK.cumsum(1) - top_BK < sampling.top_p * top_BK.sum(1, keepdim=True)
    return torch.zeros_like(probs_BV).scatter_(1, index_BK, top_BK)


def estimate_drawn(top_BK: Tensor, own_B: Tensor, sampling: Sampling) -> Tensor:
    """A token's log-prob as it was drawn, from its plain one and the K highest, in falling order.

    vLLM-Ascend gives no others. The trainer estimates alike, so the error cancels in their ratio.
    """
    kept_BK = distribution(top_BK, replace(sampling, repetition_penalty=1), ()) > 0
    is_extra_B = own_B < top_BK.masked_fill(~kept_BK, torch.inf).amin(1)
    candidates = top_BK.masked_fill(~kept_BK, -torch.inf), own_B.where(is_extra_B, -torch.inf)
    scale = 1 / sampling.temperature
    return scale * own_B - (scale * torch.column_stack(candidates)).logsumexp(1)


def draw(probs_BV: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Each sequence brings its own random number, so its batch does not affect its choice."""
    cumulative_BV = probs_BV.cumsum(1, dtype=torch.float64)
    points_B1 = cumulative_BV.new_tensor(uniforms)[:, None] * cumulative_BV[:, -1:]
    return torch.searchsorted(cumulative_BV, points_B1, right=True)[:, 0]
