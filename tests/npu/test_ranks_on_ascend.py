"""Two gloo ranks with Ascend's operators, against one process with the plain ones."""

import host_operators
import numpy as np
import pytest
from like_one_process import (
    LORA,
    LOSSES,
    OFFLOAD,
    assert_like_one_process,
    make_groups,
)
from ranks import train

from agentrl.config.loss import LossConfig


@pytest.fixture(scope="module")
def two(two):
    two(host_operators.use_in_ranks)
    return two


@pytest.mark.parametrize(
    ("model", "trainer"),
    [
        ("untied", {"parallel": {"fsdp": 2}}),
        ("tied", {"parallel": {"context": 2}, "activation_checkpointing": True}),
        ("three-heads", {"parallel": {"context": 2}}),
        ("untied", {"parallel": {"tensor": 2}}),
        ("untied", {"parallel": {"fsdp": 2}, **OFFLOAD}),
        ("untied", {"parallel": {"fsdp": 2}, **LORA}),
        ("tied", {"parallel": {"tensor": 2}, **LORA}),
        ("experts", {"parallel": {"fsdp": 2}}),
        ("experts", {"parallel": {"fsdp": 2, "expert": 2}, "activation_checkpointing": True}),
        ("experts", {"parallel": {"tensor": 2, "expert": 2}}),
    ],
    ids=str,
)
def test_fp32_gives_the_plain_gradients(two, folders, model, trainer):
    assert_like_one_process(two, folders[model], trainer, LOSSES["token"], make_groups())
    for calls in two(host_operators.take_calls):  # forward and backward
        assert len(calls) == 8 + len(host_operators.EXPERTS) * (model == "experts")


@pytest.mark.parametrize(
    "trainer",
    [{"parallel": {"context": 2}}, {"parallel": {"tensor": 2}}, {"parallel": {"fsdp": 2}, **LORA}],
    ids=str,
)
def test_bf16_is_near_fp32(two, folders, trainer):
    def first_gradient(result):
        return np.concatenate([gradient.ravel() for gradient in result[0][0].values()])

    arguments = LossConfig(), make_groups()
    exact = first_gradient(train(folders["untied"], {"lora": trainer.get("lora")}, *arguments))
    results = two(train, folders["untied"], trainer | {"precision": "bf16"}, *arguments)
    assert 1e-3 < np.linalg.norm(first_gradient(results[0]) - exact) / np.linalg.norm(exact) < 0.05
    assert all(len(calls) == 8 for calls in two(host_operators.take_calls))


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3_text", "deepseek_v3"])
def test_other_families_take_the_fused_attention_and_experts(two, family_folder, kind):
    trainer = {"parallel": {"context": 2}}
    assert_like_one_process(two, family_folder(kind), trainer, LOSSES["token"], make_groups())
    for calls in two(host_operators.take_calls):
        assert "npu_fusion_attention_grad" in calls
        assert (calls.keys() >= host_operators.EXPERTS) == (kind == "deepseek_v3")
