"""Each family through whole runs, and on real gloo ranks against one process."""

import numpy as np
import pytest
import torch
from families import FAMILIES
from like_one_process import LORA, LOSSES, OFFLOAD, assert_like_one_process, make_groups
from safetensors.torch import load_file
from support import command, exported_weights, load_oracle, read_metrics, same_weights

import agentrl
from agentrl.config.loss import LossConfig
from agentrl.episode import played_turns


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_run_trains_resumes_and_exports(kind, family_folder, recipe, tmp_path):
    recipe["model"]["path"], run = str(folder := family_folder(kind)), tmp_path / "run"
    agentrl.train(recipe, run={"steps": 1})
    agentrl.train(recipe)
    agentrl.train(recipe, run={"dir": tmp_path / "unbroken"})
    assert same_weights(run, tmp_path / "unbroken")
    assert all(0 <= line["logprob_gap"] < 1e-4 for line in read_metrics(run) if "loss" in line)
    if any(".experts." in name for name in exported_weights(run)):
        for line in (line for line in read_metrics(run) if "loss" in line):
            assert line["trainer/routing_replayed"] == 1 and line["trainer/routing_differed"] < 0.01

    came, went = load_file(folder / "model.safetensors"), exported_weights(run)
    assert came.keys() == went.keys()
    for name in came:
        is_kept = any(part in name for part in ("vis", "multi_modal", "mtp", "enorm", "correction"))
        # A key's bias and an expert that no token chose may have no gradient.
        if is_kept or not ("experts." in name or "k_proj.bias" in name):
            assert torch.equal(came[name], went[name]) == is_kept, name
    command("export", run, "--to", tmp_path / "again")
    again, expected = (
        load_oracle(each).state_dict() for each in (tmp_path / "again", run / "model")
    )
    torch.testing.assert_close(again, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    "trainer",
    [{"parallel": {"context": 2}, "activation_checkpointing": True}, {"parallel": {"fsdp": 2}}],
    ids=["context", "fsdp"],
)
def test_two_ranks_give_one_processes_gradients(two, family_folder, kind, trainer):
    assert_like_one_process(two, family_folder(kind), trainer, LOSSES["token"], make_groups())


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "deepseek_v3"])
@pytest.mark.parametrize("more", [LORA, OFFLOAD], ids=["lora", "offload"])
def test_adapters_and_offload_on_two_ranks(two, family_folder, kind, more):
    trainer = {"parallel": {"context": 2}, "share_prefixes": more is LORA} | more
    assert_like_one_process(two, family_folder(kind), trainer, LOSSES["token"], make_groups())


@pytest.mark.parametrize("kind", ["qwen3_5", "granite"])
def test_a_critic(two, family_folder, kind):
    groups, trainer = make_groups(), {"parallel": {"context": 2}}
    for turn, target in zip(played_turns(groups), np.linspace(-1, 2, 18), strict=True):
        turn.scores["value_target"] = target
    setup = {"has_critic": True}
    assert_like_one_process(two, family_folder(kind), trainer, LossConfig(), groups, setup)


def test_a_sharded_model_refreshes_the_embedded_engines_copy(family_folder, recipe, tmp_path):
    recipe["model"]["path"] = str(family_folder("qwen3_5_moe"))
    agentrl.train(recipe, trainer={"offload": {"parameters": True}, "lr": 1e-2})
    gaps = [line["logprob_gap"] for line in read_metrics(tmp_path / "run") if "loss" in line]
    assert len(gaps) == 2 and max(gaps) < 1e-4
