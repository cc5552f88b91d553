"""Variable-length attention on CUDA: flash attention, and cuDNN's for long rows."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.functional import pad, scaled_dot_product_attention

from agentrl.model.attention import Layout

# The kernel always takes fewer key heads than query heads. From torch 2.12, one has to say so.
_HAS_SWITCH = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if _HAS_SWITCH else {}
# cuDNN builds a kernel for each length, so rows are padded to a multiple of this.
_CUDNN_STEP = 512
_CUDNN_SPEEDUP = 1.7
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]  # it lacks some head sizes
# What a call of its own and the padding's copies cost a row, in pairs of query and key.
_PAIRS_PER_CALL = 2**21


class _Keys:
    """Each segment's own copy of the keys or values that it sees."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._count = len(layout.gather)
        self._are_in_place = np.array_equal(layout.gather, np.arange(self._count))
        self._gather = torch.as_tensor(layout.gather, device=device)

    def __call__(self, all_TNH: Tensor) -> Tensor:
        if self._are_in_place and len(all_TNH) == self._count:
            return all_TNH.contiguous()
        return all_TNH.index_select(0, self._gather)


class CudaAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._gathered = _Keys(layout, device)
        ends = layout.cu_q, layout.cu_k
        self._ends = [torch.tensor(each, dtype=torch.int32, device=device) for each in ends]
        self._longest = [int(np.diff(each).max()) for each in ends]
        self._earlier_keys = (layout.window or 0) - 1  # -1 is all of them

    def __call__(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float) -> Tensor:
        (cu_q, cu_k), (max_q, max_k) = self._ends, self._longest
        size, inputs = q_TNH.shape[2], [q_TNH.contiguous(), *map(self._gathered, (k_TNH, v_TNH))]
        if size % 8:  # which the kernel asks for
            inputs = [pad(each, (0, -size % 8)) for each in inputs]
        output = varlen.varlen_attn(
            inputs[0],
            inputs[1],
            inputs[2],
            cu_q,
            cu_k,
            max_q,
            max_k,
            scale=scale,
            window_size=(self._earlier_keys, 0),  # causal, aligned at the bottom right
            **_GROUPED_HEADS,
        )
        assert isinstance(output, Tensor)
        return output[..., :size] if size % 8 else output


def suits_cudnn(layout: Layout, device: torch.device) -> bool:
    if layout.window or device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 9:
        return False
    queries, keys = np.diff(layout.cu_q), np.diff(layout.cu_k)
    padded = keys + -keys % _CUDNN_STEP
    cost = (padded**2 / 2 / _CUDNN_SPEEDUP + _PAIRS_PER_CALL).sum()
    return bool(cost < (queries * (keys - queries / 2)).sum())


class CudnnAttention:
    """It takes as many queries as keys, so a shared prefix gets empty ones."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._gathered = _Keys(layout, device)
        self._queries, self._keys = np.diff(layout.cu_q).tolist(), np.diff(layout.cu_k).tolist()

    def __call__(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float) -> Tensor:
        keys, values = (self._gathered(each).split(self._keys) for each in (k_TNH, v_TNH))
        outputs = []
        for q, k, v in zip(q_TNH.split(self._queries), keys, values, strict=True):
            after = -len(k) % _CUDNN_STEP
            q_1NTH, k_1NTH, v_1NTH = (
                pad(each, (0, 0, 0, 0, len(k) - len(each), after))[None].transpose(1, 2)
                for each in (q, k, v)
            )
            with sdpa_kernel(_CUDNN_FIRST, set_priority=True):
                output_1NTH = scaled_dot_product_attention(
                    q_1NTH, k_1NTH, v_1NTH, is_causal=True, scale=scale, enable_gqa=True
                )
            outputs.append(output_1NTH.transpose(1, 2).squeeze(0)[len(k) - len(q) : len(k)])
        return torch.cat(outputs)
