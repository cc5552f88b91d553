"""The CPU's kernels, and CUDA's as far as a CPU can run them. Ascend's are in tests/npu."""

import sys
import time
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import MOE, load_decoder, write_model
from torch.nn import functional
from varlen_formula import attention, attention_gradients

from agentrl.config.training import KernelsConfig
from agentrl.model.attention import Layout, Segment
from agentrl.model.devices.matmul_rate import matmul_rate
from agentrl.model.kernels import cpu, cuda, sdpa
from agentrl.model.kernels.check import check_kernels, check_update
from agentrl.model.kernels.selection import Kernels, kernels_for

CPU = torch.device("cpu")


@pytest.mark.parametrize("heads", [(4, 2, 32), (9, 3, 16), (2, 1, 8)])
@pytest.mark.parametrize("shares", [True, False])
def test_the_cpus_kernels_equal_their_formulas(heads, shares):
    kernels = kernels_for("cpu", False, KernelsConfig())
    findings = check_kernels(kernels, CPU, torch.float32, heads, shares)
    assert {f.kernel: f.is_right for f in findings} == {"attention": True, "rms_norm": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_plain_kernels_equal_their_formulas(dtype):
    findings = list(
        check_kernels(Kernels(), CPU, dtype, (4, 2, 32), True, ["window", "delta_rule", "experts"])
    )
    assert [finding.is_right for finding in findings] == [True] * 4, findings


def test_plain_attention_asks_an_accelerator_for_nothing_that_builds_all_scores(monkeypatch):
    asked = []

    def watched(q, k, v, mask, **options):
        asked.append((mask is None or mask.dtype == torch.bool, q.shape[1] == k.shape[1]))
        return functional.scaled_dot_product_attention(q, k, v, mask, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", watched)
    layout = Layout.of([Segment(600, np.arange(600)), Segment(600, np.r_[:300, 600:1200])])
    q, k = (torch.empty(1200, heads, 8, device="meta") for heads in (4, 2))
    assert sdpa.SdpaAttention(layout, q.device)(q, k, k, 1.0).shape == q.shape
    assert asked == [(True, True)] * 2


@pytest.fixture
def flash_attention_on_the_cpu():
    """Only the two CUDA kernels stand in. torch's own `varlen_attn` and its autograd call them."""

    def settings(q, k, cu_q, cu_k, max_q, max_k, dropout, causal, scale, **window):
        assert (
            q.dtype == k.dtype == torch.bfloat16 and q.shape[1] % k.shape[1] == q.shape[2] % 8 == 0
        )
        assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q[0] == cu_k[0] == dropout == 0
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        earlier = window.pop("window_size_left")
        assert window == {"window_size_right": 0} and causal == (earlier == -1)
        return (cu_q[1:].tolist(), cu_k[1:].tolist()), scale, "bottom right" if causal else earlier

    def forward(q, k, v, *rest, **options):
        output = attention(q, k, v, *settings(q, k, *rest[:6], **options))
        return output, torch.empty(q.shape[1], len(q)), *torch.empty(3, 0)

    def backward(gradient, q, k, v, output, lse, *rest, **options):
        return attention_gradients(gradient, q, k, v, *settings(q, k, *rest[:6], **options))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize("heads", [(4, 2, 32), (2, 2, 12)])
def test_cudas_call_fits_this_torch(flash_attention_on_the_cpu, heads):
    kernels = kernels_for("cuda", True, KernelsConfig())
    own = Kernels(kernels.attention, experts=kernels.experts)
    findings = list(check_kernels(own, CPU, torch.bfloat16, heads, needs=["window", "experts"]))
    assert [finding.is_right for finding in findings] == [True] * 3, findings
    assert kernels != kernels_for("cuda", False, KernelsConfig())


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_one_rank_with_fp32_weights_takes_cudas_grouped_matmul(tiny_model, tmp_path, kind):
    """torch has that operator for a CPU too."""
    folder, gradients = write_model(tmp_path, tiny_model, kind, **MOE), []
    for wanted in (True, False):
        experts = kernels_for("cuda", True, KernelsConfig(experts=wanted)).experts
        model = load_decoder(folder, bf16=True, kernels=Kernels(experts=experts))
        with patch.object(torch, "_grouped_mm", wraps=torch._grouped_mm) as grouped:
            model.hidden(np.arange(40), Layout.of([Segment(40, np.arange(40))])).sum().backward()
        assert grouped.called == wanted
        assert all(call.args[0].dtype == torch.bfloat16 for call in grouped.call_args_list)
        stacks = [weight for weight in model.weights().values() if weight.ndim == 3]
        gradients.append(torch.cat([stack.grad.flatten() for stack in stacks]))
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


def test_padded_rows_for_cudnn_equal_the_formula():
    (finding,) = check_kernels(Kernels(cuda.CudnnAttention), CPU, torch.float32, (4, 2, 16))
    assert finding.is_right, finding.detail


@pytest.mark.parametrize(
    ("segments", "suits"),
    [
        ([(9000, 9000), (7000, 7200)], True),
        ([(300, 300)] * 40, False),
        ([(9000, 9000), *[(100, 9100)] * 7], False),
        ([(1, 20000)], False),
    ],
)
def test_cudnn_takes_long_rows_that_share_little(monkeypatch, segments, suits):
    layout = Layout.of([Segment(queries, np.arange(keys)) for queries, keys in segments])
    for major, expected in [(9, suits), (8, False)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, m=major: (m, 0))
        assert cuda.suits_cudnn(layout, torch.device("cuda")) == expected


def test_the_check_names_a_wrong_adamw(monkeypatch):
    assert [finding.is_right for finding in check_update(Kernels(), CPU)] == [True, True]
    real = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **o: real(*a, **o | {"beta2": 0.91}))
    assert [f.kernel for f in check_update(Kernels(), CPU) if not f.is_right] == ["adamw"]
    assert [finding.is_right for finding in check_update(Kernels(adamw=False), CPU)] == [True]


def test_an_installed_fla_kernel_is_used_on_a_device(monkeypatch):
    """transformers' plain form of it stands in, a sequence at a time."""

    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

    def kernel(*inputs, initial_state, cu_seqlens, **options):
        parts = (each.split(cu_seqlens.diff().tolist(), dim=1) for each in inputs)
        results = [
            qwen.torch_chunk_gated_delta_rule(*own, initial_state=first[None], **options)
            for first, *own in zip(initial_state, *parts, strict=True)
        ]
        outputs, lasts = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), torch.cat(lasts)

    plain, module = Kernels().delta_rule, SimpleNamespace(chunk_gated_delta_rule=kernel)
    assert kernels_for("cuda", True, KernelsConfig()).delta_rule is plain
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__spec__=ModuleSpec("fla", None)))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    assert kernels_for("cuda", True, KernelsConfig(delta_rule=False)).delta_rule is plain
    tuned = Kernels(delta_rule=kernels_for("cuda", True, KernelsConfig()).delta_rule)
    _, finding = check_kernels(tuned, CPU, torch.bfloat16, (2, 2, 32), needs=["delta_rule"])
    assert tuned.delta_rule is not plain and finding.is_right, finding.detail


@pytest.mark.parametrize(("onednn", "avx512"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("rows", [0, 1, 8, 100])
def test_each_way_to_multiply_on_a_cpu_equals_the_formula(monkeypatch, onednn, avx512, rows):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu, "_USES_ONEDNN", onednn)
    monkeypatch.setattr(cpu, "_HAS_AVX512", avx512)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(1, rows, 48), (40, 24), (40,)]]
    x, weight, bias = inputs[0][..., ::2], *inputs[1:]
    expected = (x.double() @ weight.double().T + bias).float()
    with torch.no_grad():
        torch.testing.assert_close(cpu.linear(x, weight, bias), expected)
    gradients = (
        torch.autograd.grad(output.square().sum(), inputs, retain_graph=True)
        for output in (cpu.linear(x, weight, bias), expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-3)


def test_time_off_the_core_does_not_lower_the_rate_that_mfu_divides_by():
    def descheduled(left, right):
        time.sleep(0.2)

    assert matmul_rate(torch.device("cpu"), torch.float32, 1, (descheduled,)) > 2 * 1024**3 / 0.1
