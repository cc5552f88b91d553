"""Ascend's kernels in one process, through the real torch_npu. No accelerator runs here."""

import numpy as np
import pytest
import torch
import torch_npu
from host_operators import EXPERTS, FORWARD, take_calls
from support import MOE, episode_of, load_decoder, load_oracle, write_model

from agentrl import RunError
from agentrl.config.loss import LossConfig
from agentrl.config.training import KernelsConfig, TrainerConfig
from agentrl.model.attention import Layout, Segment
from agentrl.model.kernels.check import check_kernels, require_right_kernels
from agentrl.model.kernels.sdpa import SdpaAttention
from agentrl.model.kernels.selection import kernels_for
from tests.trainer.test_gradients import assert_same_gradients, gradients_of, oracle_gradients

CPU = torch.device("cpu")
NAMES = list(FORWARD)
ASCEND = kernels_for("npu", True, KernelsConfig())
GROUPS = [[episode_of((list(range(1, 20)), [30 + n] * n, n - 2.5)) for n in (1, 2, 5)]]


@pytest.fixture(autouse=True)
def no_calls_yet():
    take_calls()


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("m"), tiny_model, head_dim=16, rms_norm_eps=0.01)


@pytest.mark.parametrize("off", [None, *NAMES])
def test_gradients_through_ascends_operators_equal_transformers(folder, off):
    kernels = kernels_for("npu", False, KernelsConfig(**{off: False} if off else {}))
    decoder = load_decoder(folder, kernels=kernels, checkpointing=True)
    actual, _ = gradients_of(decoder, GROUPS, TrainerConfig(), LossConfig())
    assert_same_gradients(actual, oracle_gradients(load_oracle(folder), GROUPS, LossConfig())[0])
    called = take_calls()
    assert {name for name in NAMES if FORWARD[name] in called} == set(NAMES) - {off}
    assert len(called) == 2 * len(set(NAMES) - {off})  # each with its backward operator


@pytest.mark.parametrize("grouped", [True, False])
def test_experts_gradients_equal_transformers(tiny_model, tmp_path, grouped):
    folder = write_model(tmp_path, tiny_model, "qwen3_moe", **MOE | {"num_experts": 32})
    kernels = kernels_for("npu", False, KernelsConfig(experts=grouped))
    decoder = load_decoder(folder, kernels=kernels, checkpointing=True)
    actual, _ = gradients_of(decoder, GROUPS, TrainerConfig(), LossConfig())
    assert_same_gradients(actual, oracle_gradients(load_oracle(folder), GROUPS, LossConfig())[0])
    assert (take_calls().keys() >= EXPERTS) == grouped
    gradients_of(
        load_decoder(folder, kernels=kernels, bf16=True), GROUPS, TrainerConfig(), LossConfig()
    )
    assert (take_calls().keys() >= EXPERTS) == grouped  # with fp32 weights, under autocast


def test_bf16_and_unshared_prefixes_keep_the_operators_rules(folder, monkeypatch):
    real, lengths = torch_npu.npu_fusion_attention, []

    def watched(*arguments, **options):
        lengths.append((options["actual_seq_qlen"], options["actual_seq_kvlen"]))
        return real(*arguments, **options)

    monkeypatch.setattr(torch_npu, "npu_fusion_attention", watched)
    decoder = load_decoder(folder, kernels=ASCEND, bf16=True)
    for share in (True, False):
        lengths.clear()
        gradients_of(decoder, GROUPS, TrainerConfig(share_prefixes=share), LossConfig())
        assert all((queries != keys) == share for queries, keys in lengths) and lengths


@pytest.mark.parametrize(("segments", "keys"), [(2500, 3), (60, 20_000)])
def test_more_than_one_call_takes_is_split(segments, keys):
    layout = Layout.of([Segment(1, np.arange(keys))] * segments)
    q, k, v = torch.randn(segments, 1, 2), torch.randn(keys, 1, 2), torch.randn(keys, 1, 2)
    found, expected = (
        each(layout, CPU)(q, k, v, 0.5) for each in (ASCEND.attention, SdpaAttention)
    )
    assert torch.allclose(found, expected, atol=1e-5)
    assert take_calls()["npu_fusion_attention"] > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_passes_right_kernels(dtype):
    findings = check_kernels(ASCEND, CPU, dtype, (4, 2, 32), needs=["experts"])
    assert {f.kernel: f.is_right for f in findings} == dict.fromkeys([*NAMES, "experts"], True)


@pytest.mark.parametrize("off_by", [0, 1])
def test_the_check_holds_a_window_to_the_key(monkeypatch, off_by):
    real = torch_npu.npu_fusion_attention
    wider = lambda *a, **o: real(*a, **o | {"pre_tockens": o.get("pre_tockens", 0) + off_by})  # noqa: E731
    monkeypatch.setattr(torch_npu, "npu_fusion_attention", wider)
    whole, window, *_ = check_kernels(ASCEND, CPU, torch.bfloat16, (4, 2, 32), needs=["window"])
    assert whole.is_right and window.is_right != off_by


def wrong_past_512(real, q, *rest, **options):
    output = real(q, *rest, **options)[0]
    return (torch.cat([output[:513], output[513:514] * 0.5, output[514:]]),)


def no_gradient_for_keys(real, q, k, *rest, **options):
    return real(q, 0 * k + k.detach(), *rest, **options)


def unused_experts_left_unwritten(real, *arguments, group_list, group_type, **options):
    (output,) = real(*arguments, group_list=group_list, group_type=group_type, **options)
    if group_type == 2:
        output[1:][group_list.diff() == 0] = 1.0
    return [output]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("operator", "fault", "named"),
    [
        ("fusion_attention", lambda f, *a, **o: f(*a, **o | {"atten_mask": None}), "attention"),
        ("fusion_attention", lambda f, *a, **o: f(*a, **o | {"scale": 1.0}), "attention"),
        ("fusion_attention", lambda f, *a, **o: f(*a, **o | {"sparse_mode": 2}), "attention"),
        ("fusion_attention", wrong_past_512, "attention"),
        ("fusion_attention", no_gradient_for_keys, "attention"),
        ("rms_norm", lambda f, x, weight, epsilon: f(x, weight), "rms_norm"),
        ("rotary_mul", lambda f, x, cos, sin, **o: f(x, cos, -sin), "rope"),
        ("swiglu", lambda f, x, dim: f(x, dim) * torch.nan, "swiglu"),
        ("swiglu", lambda f, x, dim: 1 / 0, "swiglu"),
        ("grouped_matmul", unused_experts_left_unwritten, "experts"),
        ("moe_token_unpermute", lambda f, y, at, probs: f(y, at.argsort().int(), probs), "experts"),
    ],
)
def test_the_check_names_a_wrong_kernel(monkeypatch, operator, fault, named, dtype):
    real = getattr(torch_npu, f"npu_{operator}")
    monkeypatch.setattr(torch_npu, f"npu_{operator}", lambda *a, **o: fault(real, *a, **o))
    with pytest.raises(RunError, match=rf"trainer\.kernels\.{named}=false"):
        require_right_kernels(ASCEND, CPU, dtype, needs=["experts"])


def test_unshared_prefixes_get_past_a_kernel_that_needs_equal_lengths(monkeypatch):
    real = torch_npu.npu_fusion_attention
    top_left = lambda *arguments, **options: real(*arguments, **options | {"sparse_mode": 2})  # noqa: E731
    monkeypatch.setattr(torch_npu, "npu_fusion_attention", top_left)
    for shares in (True, False):
        attention, *_ = check_kernels(ASCEND, CPU, torch.float32, (4, 2, 32), shares)
        assert attention.is_right != shares
