"""What the kernels compute, stated as plainly as possible, for the start-up check."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from agentrl.model.attention import Segment


def attention(
    segments: Sequence[Segment], scale: float, window: int | None, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    outputs = []
    for queries, path in segments:
        scores = torch.einsum("qnh,knh->nqk", q[path[-queries:]], k[path]) * scale
        age = torch.arange(len(path))[-queries:, None] - torch.arange(len(path))
        weights = scores.masked_fill(
            (age < 0) | (age >= (window or len(path))), -torch.inf
        ).softmax(-1)
        outputs.append(torch.einsum("nqk,knh->qnh", weights, v[path]))
    return torch.cat(outputs)


def delta_rule(
    lengths: list[int], q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor, first: Tensor
) -> tuple[Tensor, Tensor]:
    q, k = (each / each.norm(dim=2, keepdim=True) for each in (q, k))
    tokens, outputs, lasts = zip(q, k, v, decay.exp(), rate, strict=True), [], []
    for length, state in zip(lengths, first, strict=True):
        for query, key, value, kept, learnt in islice(tokens, length):
            state = kept[:, None, None] * state
            error = value[:, None] - key[:, None] @ state
            state = state + learnt[:, None, None] * key[..., None] * error
            outputs.append((query[:, None] @ state)[:, 0] * q.shape[2] ** -0.5)
        lasts.append(state)
    return torch.stack(outputs), torch.stack(lasts)


def experts(chosen: Tensor, x: Tensor, stack: Tensor, weights: Tensor) -> Tensor:
    shares = weights.new_zeros(len(x), len(stack)).scatter(1, chosen, weights)
    return torch.einsum("td,efd,te->tf", x, stack, shares)


def logprobs(logits: Tensor, rows: Tensor, labels: Tensor, temperature: float) -> Tensor:
    logprobs = (logits / temperature).log_softmax(1)
    entropy = -(logprobs.exp() * logprobs).sum(1)
    return torch.stack([logprobs[rows, labels], entropy[rows], logits.log_softmax(1)[rows, labels]])
