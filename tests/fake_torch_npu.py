"""torch_npu's fused operators as their documentation states them: each rule, and each default."""

from collections import Counter

import torch

calls = Counter()
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    *,
    atten_mask=None,
    scale=1.0,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    calls["attention"] += 1
    assert input_layout == "TND" and query.ndim == key.ndim == 3 and key.shape == value.shape
    assert all(type(each) is torch.Tensor for each in (query, key, value))
    assert query.dtype == key.dtype == value.dtype and query.dtype in _FLOATS
    assert head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 768 and max(len(query), len(key)) <= 10**6
    for ends, tensor in [(actual_seq_qlen, query), (actual_seq_kvlen, key)]:
        assert type(ends) is list and all(type(end) is int for end in ends)
        assert ends[0] > 0 and ends == sorted(ends) and ends[-1] == len(tensor)
    assert len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
    if atten_mask is not None:
        assert sparse_mode in (2, 3) and atten_mask.dtype == torch.bool
        assert torch.equal(atten_mask, torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    key, value = (each.repeat_interleave(head_num // key.shape[1], 1) for each in (key, value))
    outputs = []
    for q, k, v in zip(
        query.tensor_split(actual_seq_qlen[:-1]),
        key.tensor_split(actual_seq_kvlen[:-1]),
        value.tensor_split(actual_seq_kvlen[:-1]),
        strict=True,
    ):
        assert len(q) <= len(k)
        scores = torch.einsum("qnh,knh->nqk", q.float(), k.float()) * scale
        if atten_mask is not None:  # without it nothing is masked, whatever the mode
            shift = len(k) - len(q) if sparse_mode == 3 else 0
            hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(shift + 1)
            scores = scores.masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("nqk,knh->qnh", scores.softmax(-1), v.float()))
    return torch.cat(outputs).to(query.dtype), None, None, None, 0, 0, 0


def npu_rms_norm(x, gamma, epsilon=1e-6):
    calls["rms_norm"] += 1
    assert x.dtype == gamma.dtype and x.dtype in _FLOATS and gamma.shape == x.shape[-gamma.ndim :]
    assert not hasattr(x, "placements") and not hasattr(gamma, "placements")
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(x.dtype), inverse


def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    calls["rope"] += 1
    assert rotary_mode == "half" and x.dtype == cos.dtype == sin.dtype
    assert x.ndim == cos.ndim == 4 and cos.shape == sin.shape and not hasattr(x, "placements")
    assert cos.shape[-1] == x.shape[-1] < 896 and x.shape[-1] % 2 == 0
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def npu_swiglu(x, dim=-1):
    calls["swiglu"] += 1
    assert x.is_contiguous() and x.shape[dim] % 2 == 0 and not hasattr(x, "placements")
    gate, up = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up
