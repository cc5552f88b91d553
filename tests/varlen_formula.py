"""Variable-length attention and its gradient by their formulas, where no accelerator computes them.

`ends` has the cumulative ends of the queries and those of the keys. `corner` is where the causal
mask is aligned: "top left", "bottom right", or None for no mask. A number is a band at the bottom
right: that many keys before a query's own.
"""

import torch


def _segments(q, k, ends, scale, corner):
    """Each one's queries, its keys, and its attention weights."""
    group, q_start, k_start = q.shape[1] // k.shape[1], 0, 0
    for q_stop, k_stop in zip(*ends, strict=True):
        queries, keys = slice(q_start, q_stop), slice(k_start, k_stop)
        grouped = q[queries].unflatten(1, (-1, group))
        scores = torch.einsum("qngh,knh->ngqk", grouped, k[keys]) * scale
        rows, columns = scores.shape[2:]
        assert 0 < rows <= columns
        if isinstance(corner, int):
            scores += torch.full((rows, columns), -torch.inf).tril(columns - rows - corner - 1)
        if corner is not None:
            ahead = 0 if corner == "top left" else columns - rows
            scores += torch.full((rows, columns), -torch.inf).triu(ahead + 1)
        yield queries, keys, scores.softmax(-1)
        q_start, k_start = q_stop, k_stop


@torch.autocast("cpu", enabled=False)
def attention(q, k, v, ends, scale, corner):
    parts = [
        torch.einsum("ngqk,knh->qngh", weights, v[keys].float())
        for _, keys, weights in _segments(q.float(), k.float(), ends, scale, corner)
    ]
    return torch.cat(parts).flatten(1, 2).to(q.dtype)


@torch.autocast("cpu", enabled=False)
def attention_gradients(by_output, q, k, v, ends, scale, corner):
    dtype, (q, k, v), parts = q.dtype, (each.float() for each in (q, k, v)), []
    for queries, keys, weights in _segments(q, k, ends, scale, corner):
        own, given = (
            each[queries].float().unflatten(1, (k.shape[1], -1)) for each in (q, by_output)
        )
        by_weights = torch.einsum("qngh,knh->ngqk", given, v[keys])
        by_scores = scale * weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True))
        by_q = torch.einsum("ngqk,knh->qngh", by_scores, k[keys]).flatten(1, 2)
        by_k = torch.einsum("ngqk,qngh->knh", by_scores, own)
        parts.append((by_q, by_k, torch.einsum("ngqk,qngh->knh", weights, given)))
    return tuple(torch.cat(each).to(dtype) for each in zip(*parts, strict=True))
