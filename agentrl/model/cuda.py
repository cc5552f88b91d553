"""Variable-length flash attention on CUDA."""

import inspect

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from agentrl.model.attention import Layout


class CudaAttention:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._gather = torch.as_tensor(layout.gather, device=device)
        ends = layout.cu_q, layout.cu_k
        self._ends = [torch.tensor(each, dtype=torch.int32, device=device) for each in ends]
        self._longest = [int(np.diff(each).max()) for each in ends]
        # Older releases of torch have no such switch, and want as many key heads as query heads.
        self._groups_heads = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters

    def __call__(self, q_TNH: Tensor, k_TNH: Tensor, v_TNH: Tensor, scale: float) -> Tensor:
        k_TNH, v_TNH = k_TNH.index_select(0, self._gather), v_TNH.index_select(0, self._gather)
        options = {"enable_gqa": True} if self._groups_heads else {}
        if not self._groups_heads:
            repeats = q_TNH.shape[1] // k_TNH.shape[1]
            k_TNH, v_TNH = k_TNH.repeat_interleave(repeats, 1), v_TNH.repeat_interleave(repeats, 1)
        (cu_q, cu_k), (max_q, max_k) = self._ends, self._longest
        output = varlen.varlen_attn(
            q_TNH.contiguous(),
            k_TNH,
            v_TNH,
            cu_q,
            cu_k,
            max_q,
            max_k,
            scale=scale,
            window_size=(-1, 0),  # causal, aligned at the bottom right
            **options,  # type: ignore[arg-type]
        )
        assert isinstance(output, Tensor)
        return output
