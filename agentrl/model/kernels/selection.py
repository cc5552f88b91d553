"""Which kernels go with a device and a precision."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from agentrl.config.cluster import DeviceKind
from agentrl.config.training import KernelsConfig
from agentrl.model.attention import Attend, Layout
from agentrl.model.kernels import ascend, cpu
from agentrl.model.kernels.cuda import CudaAttention, CudnnAttention, suits_cudnn
from agentrl.model.kernels.delta_rule import ChunkedDeltaRule, DeltaRule, FlaDeltaRule
from agentrl.model.kernels.experts import ExpertKernels, grouped_mm
from agentrl.model.kernels.sdpa import SdpaAttention


@dataclass(frozen=True)
class Kernels:
    """Where one is None, TorchTitan's own code runs."""

    attention: Callable[[Layout, torch.device], Attend] = SdpaAttention
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    rope: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    delta_rule: Callable[[Sequence[int], torch.device], DeltaRule] = ChunkedDeltaRule
    experts: ExpertKernels = field(default_factory=ExpertKernels)
    logprobs: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    """From logits, each target's row (in rising order) and label, and a temperature, to three rows
    in fp32: log-probs, entropies, and log-probs at temperature 1, which pass no gradient on."""
    cudnn: Callable[[Layout, torch.device], Attend] | None = None
    adamw: bool = True
    """Whether it is fused."""
    pinned_memory: bool = True

    def fastest_attention(self, layout: Layout, device: torch.device) -> Attend:
        if self.cudnn is not None and suits_cudnn(layout, device):
            return self.cudnn(layout, device)
        return self.attention(layout, device)


def kernels_for(kind: DeviceKind, bf16: bool, wanted: KernelsConfig) -> Kernels:
    kernels = _of_the_device(kind, bf16, wanted)
    kernels = replace(kernels, adamw=wanted.adamw, pinned_memory=wanted.pinned_memory)
    if wanted.experts and kind == "npu":
        kernels = replace(kernels, experts=ExpertKernels(ascend.permute, ascend.grouped_matmul))
    elif wanted.experts and kind == "cuda" and bf16:
        kernels = replace(kernels, experts=ExpertKernels(matmul=grouped_mm))
    if kind != "cpu" and bf16 and wanted.delta_rule and importlib.util.find_spec("fla"):
        return replace(kernels, delta_rule=FlaDeltaRule)
    return kernels


def _of_the_device(kind: DeviceKind, bf16: bool, wanted: KernelsConfig) -> Kernels:
    if kind == "npu":
        return Kernels(
            ascend.AscendAttention if wanted.attention else SdpaAttention,
            ascend.rms_norm if wanted.rms_norm else None,
            ascend.rope if wanted.rope else None,
            ascend.swiglu if wanted.swiglu else None,
        )
    if kind == "cuda" and bf16:  # flash attention has no fp32
        kernels = Kernels()
        if wanted.attention:
            kernels = Kernels(CudaAttention, cudnn=CudnnAttention if wanted.cudnn else None)
        if not importlib.util.find_spec("triton"):  # it comes with torch on Linux
            return kernels
        from agentrl.model.kernels import triton_layers, triton_logprobs

        return replace(
            kernels,
            rms_norm=triton_layers.rms_norm if wanted.rms_norm else None,
            rope=triton_layers.rope if wanted.rope else None,
            swiglu=triton_layers.swiglu if wanted.swiglu else None,
            logprobs=triton_logprobs.target_logprobs if wanted.logprobs else None,
        )
    if kind == "cpu" and not bf16 and wanted.rms_norm:
        return Kernels(rms_norm=cpu.rms_norm)
    return Kernels()
