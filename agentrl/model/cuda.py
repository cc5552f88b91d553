"""Variable-length flash attention on CUDA."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from agentrl.model.attention import Layout

# The kernel always takes fewer key heads than query heads. From torch 2.12, one has to say so.
_HAS_SWITCH = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if _HAS_SWITCH else {}


class CudaAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._gather = torch.as_tensor(layout.gather, device=device)
        ends = layout.cu_q, layout.cu_k
        self._ends = [torch.tensor(each, dtype=torch.int32, device=device) for each in ends]
        self._longest = [int(np.diff(each).max()) for each in ends]
        self._earlier_keys = (layout.window or 0) - 1  # -1 is all of them

    def __call__(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float) -> Tensor:
        (cu_q, cu_k), (max_q, max_k) = self._ends, self._longest
        output = varlen.varlen_attn(
            q_TNH.contiguous(),
            k_TNH.index_select(0, self._gather),
            v_TNH.index_select(0, self._gather),
            cu_q,
            cu_k,
            max_q,
            max_k,
            scale=scale,
            window_size=(self._earlier_keys, 0),  # causal, aligned at the bottom right
            **_GROUPED_HEADS,
        )
        assert isinstance(output, Tensor)
        return output
