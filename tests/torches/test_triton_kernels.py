"""The GPU's own kernels, run by Triton's interpreter. tests/gpu compiles them."""

import os
import subprocess
import sys

import pytest

CHECK = """
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from agentrl.model.kernels import triton_layers as layers
from agentrl.model.kernels.selection import Kernels
from agentrl.model.kernels.check import check_kernels
from agentrl.model.kernels.triton_logprobs import target_logprobs

kernels = Kernels(
    rms_norm=layers.rms_norm, rope=layers.rope, swiglu=layers.swiglu, logprobs=target_logprobs
)
for finding in check_kernels(kernels, torch.device("cpu"), torch.float32, (3, 1, 24)):
    print(finding.kernel if finding.is_right else finding)

# Under tensor parallelism, inputs and gradients may be collectives that are still under way.
x, weight, gradient, results = torch.randn(5, 8), torch.randn(8), torch.randn(5, 8), []
for wrap in (torch.clone, AsyncCollectiveTensor):
    output = layers.rms_norm(given := wrap(x).requires_grad_(), weight, 0.1)
    results.append(torch.stack([output, *torch.autograd.grad(output, given, wrap(gradient))]))
assert torch.equal(*results)
"""


def test_each_equals_its_formula():
    pytest.importorskip("triton", "3.8", "an older interpreter cannot loop under NumPy 2.4")
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    printed = subprocess.check_output([sys.executable, "-c", CHECK], env=variables, text=True)
    assert printed.split() == ["attention", "rms_norm", "rope", "swiglu", "logprobs"]
