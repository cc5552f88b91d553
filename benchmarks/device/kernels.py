"""Each kernel against its formula, forward and backward, and the fallback too."""

import torch

from agentrl.config.training import KernelsConfig
from agentrl.model.kernels.check import check_kernels
from agentrl.model.kernels.selection import Kernels, kernels_for
from benchmarks.device.bench import Bench, Figures


def measure(bench: Bench) -> Figures:
    config, wrong = bench.size.config, []
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    for precision, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        default = kernels_for(bench.kind, precision == "bf16", KernelsConfig())
        for title, kernels in ((precision, default), (f"{precision} fallback", Kernels())):
            for finding in check_kernels(kernels, bench.device, dtype, heads):
                yield (name := f"{title} {finding.kernel}"), finding.detail
                wrong += [] if finding.is_right else [name]
    assert not wrong, f"These kernels are wrong: {', '.join(wrong)}"
