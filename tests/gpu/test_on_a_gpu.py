"""A real GPU against the CPU, which the other tests hold to transformers. `make test-gpu`."""

import json
import os

import numpy as np
import pytest
import torch
from families import FAMILIES
from like_one_process import LORA, LOSSES, OFFLOAD, make_groups
from ranks import make_rank, train
from support import MOE, write_model

import agentrl
from agentrl.config.training import KernelsConfig
from agentrl.engines.protocol import Sampling
from agentrl.engines.vllm.standalone.agentrl_channel import Channel
from agentrl.model.kernels.check import check_kernels
from agentrl.model.kernels.selection import kernels_for

DEVICE = os.environ["TESTED_DEVICE"]  # `cpu` rehearses them
# With the usual small weights, bf16's rounding is not amplified from layer to layer.
CALM = {"head_dim": 32, "hidden_size": 96, "initializer_range": 0.02}
SETTINGS = {
    "plain": ({}, {}),
    "checkpointing": ({"activation_checkpointing": True}, {}),
    "lora": (LORA, {}),
    "offload": (OFFLOAD, {}),
    "critic": ({}, {"has_critic": True}),
    "temperature": ({}, {"sampling": Sampling(temperature=0.7)}),
    "truncation": ({}, {"sampling": Sampling(top_p=0.999)}),
    "compile": ({"compile": True}, {}),
}


@pytest.fixture(scope="module")
def dense(tiny_model, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("dense"), tiny_model, **CALM)


def error_against_the_cpu(folder, precision, trainer, setup):
    """Of the gradient, all weights together."""

    def gradient(device, changes):
        groups = make_groups()
        for turn in (turn for group in groups for episode in group for turn in episode.turns):
            turn.scores["value_target"] = 0.5
        steps, _, _ = train(folder, changes, LOSSES["token"], groups, setup | device)
        return np.concatenate([each.ravel() for step in steps for each in step.values()])

    expected = gradient({}, {key: trainer[key] for key in trainer.keys() & {"lora"}})
    found = gradient({"device": DEVICE}, trainer | {"precision": precision})
    print(error := np.linalg.norm(found - expected) / np.linalg.norm(expected))
    return error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("heads", [(16, 8, 128), (9, 3, 64), (3, 3, 96), (4, 1, 256), (4, 2, 12)])
def test_each_kernel_equals_its_formula(heads, dtype):
    kernels = kernels_for(DEVICE, dtype == torch.bfloat16, KernelsConfig())
    needs = ["window", *["delta_rule"] * (heads[2] == 128)]
    findings = check_kernels(kernels, torch.device(DEVICE), dtype, heads, True, needs)
    assert [finding for finding in findings if not finding.is_right] == []


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("bf16", 0.03)])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_gives_the_cpus_gradient(dense, name, precision, limit):
    assert error_against_the_cpu(dense, precision, *SETTINGS[name]) < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("bf16", 0.1)])
@pytest.mark.parametrize("trainer", [{}, OFFLOAD], ids=["autocast", "fsdp"])
def test_experts_give_the_cpus_gradient(tiny_model, tmp_path, trainer, precision, limit):
    folder = write_model(tmp_path, tiny_model, "qwen3_moe", **MOE | CALM)
    assert error_against_the_cpu(folder, precision, trainer, {}) < limit


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("bf16", 0.3)])
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_gives_the_cpus_gradient(family_folder, kind, precision, limit):
    """Their weights are large, so bf16 is far off on a CPU too."""
    assert error_against_the_cpu(family_folder(kind), precision, {}, {}) < limit


def test_moments_on_the_host_and_parking_change_no_weight(dense):
    def weights(offload, parks):
        trainer = {"precision": "fp32", "lr": 1e-2, "offload": {"optimizer": offload}}
        rank = make_rank(dense, trainer, LOSSES["token"], device=DEVICE)
        for _ in range(3):
            rank.update(make_groups(), 1.0)
            if parks:
                rank.park()
        return rank.logprobs_of(range(40))

    assert weights(True, True) == pytest.approx(weights(False, False), abs=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"trainer.offload.optimizer": True, "loss.kl": 0.1, "trainer.offload.reference": True},
        {"trainer.offload.parameters": True, "rollout.top_k": 20, "rollout.temperature": 0.8},
        {"trainer.lora.rank": 4, "eval.repetition_penalty": 1.1},
    ],
    ids=["plain", "offload", "fsdp", "lora"],
)
def test_a_run_trains_resumes_and_exports(recipe, tmp_path, changes):
    changes = changes | {"cluster.device": DEVICE}
    agentrl.train(recipe, **changes)
    summary = agentrl.train(recipe, **changes, **{"run.steps": 3})
    lines = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    assert summary["steps"] == sum(line["trainer/updates"] for line in lines) == 3
    assert max(line["logprob_gap"] for line in lines) < 0.02
    agentrl.evaluate(recipe, **{"model.path": summary["model"], "run.dir": tmp_path / "eval"})


def test_a_broadcast_group_opens_and_sends(monkeypatch):
    """With one member, since NCCL refuses two on a device."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    channel = Channel(torch.distributed.HashStore(), "alone", 0, 1, torch.device(DEVICE, 0), 30)
    channel.start(sent := torch.arange(5.0, device=DEVICE))
    channel.wait()
    assert sent.tolist() == [0, 1, 2, 3, 4]
