"""The long tasks' `tiny` recipes as they are shipped, from a random model on."""

import pytest
from agentrl_recipes.tiny_model import write_tiny_model

import agentrl


@pytest.mark.parametrize("task", ["errand", "hops"])
def test_grpo_learns_it(task, tmp_path):
    write_tiny_model(task, tmp_path / "random", seed=1)
    start = {"model.path": tmp_path / "random", "run.seed": 1, "eval.tasks": 0}
    imitator = agentrl.sft(f"{task}/tiny-sft", **start, run={"dir": tmp_path / "sft"})
    summary = agentrl.train(
        f"{task}/tiny", model={"path": imitator["model"]}, run={"dir": tmp_path / "rl", "seed": 1}
    )
    print(summary["before"]["success"], summary["after"]["success"])
    assert 0 < summary["before"]["success"] < 0.3 and summary["after"]["success"] > 0.6
