"""`make test-torches` runs these on the oldest and the newest torch that AgentRL allows."""

import os

import pytest
import torch
from like_one_process import LORA, LOSSES, assert_like_one_process, make_groups
from support import read_metrics

import agentrl


def test_it_is_the_torch_that_was_asked_for():
    assert torch.__version__.startswith(os.environ["TESTED_TORCH"] + ".")


def test_one_process_and_two_ranks_resume_each_others_run(recipe, tmp_path):
    for steps, ranks in enumerate([1, 1, 2, 1], 1):
        agentrl.train(recipe, trainer={"parallel": {"context": ranks}}, run={"steps": steps})
    lines = read_metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in lines)


@pytest.mark.parametrize(
    ("model", "trainer"),
    [
        ("tied", {"parallel": {"fsdp": 2}, "activation_checkpointing": True}),
        ("untied", {"parallel": {"tensor": 2}, **LORA}),
        ("experts", {"parallel": {"fsdp": 2, "expert": 2}}),
        ("experts", {"parallel": {"tensor": 2, "expert": 2}}),
    ],
    ids=str,
)
def test_two_ranks_give_the_gradients_of_one(two, folders, model, trainer):
    assert_like_one_process(two, folders[model], trainer, LOSSES["token"], make_groups())
