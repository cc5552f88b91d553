"""`wordle/qwen3-1.7b` with a small model and batch: real Ray ranks, real vLLM, real torch_npu."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from ascend_ranks import Gradients, prepare, results
from support import command, read_metrics, write_model
from watching import VLLM_PYTHON

import agentrl
from agentrl.cluster.ranks import RayTrainerGroup
from agentrl.config.training import KernelsConfig, ParallelConfig
from agentrl.trainer.rank import Rank

SMALL_BATCH = ["rollout.tasks_per_step=2", "trainer.mini_batch_tasks=1", "run.steps=2"]
PLAIN = {
    "parallel": ParallelConfig(),
    "kernels": KernelsConfig(rms_norm=False),
    "share_prefixes": False,
    "activation_checkpointing": False,
    "precision": "fp32",
}


@pytest.fixture(scope="module")
def player(tiny_model, tmp_path_factory):
    """Fine-tuned on games first, as the course's is. The CPU vLLM is built for its head size."""
    folder = tmp_path_factory.mktemp("player")
    sizes = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2}
    write_model(folder, tiny_model, tie_word_embeddings=True, max_position_embeddings=5120, **sizes)
    recipe = {"model": {"path": folder}, "env": {"id": "wordle", "options": {"words": 156}}}
    run = {"dir": folder / "sft", "steps": 80, "save_every": 80}
    more = {"sft": {"batch_size": 2, "skill": 0.2}, "trainer": {"lr": 1e-2}, "eval": {"tasks": 0}}
    return agentrl.sft(recipe, run=run, **more)["model"]


@pytest.fixture
def train(player, tmp_path, monkeypatch):
    """Gives each optimizer step's gradient: the ranks', and the plain path's in fp32."""

    def run_recipe(*overrides):
        build, run, beside, found = RayTrainerGroup.build, RayTrainerGroup.run, [], []

        def build_all(trainers, setup):
            trainers._on_all(prepare)
            build(trainers, setup)
            beside.append(Rank(replace(setup, trainer=setup.trainer.model_copy(update=PLAIN))))

        def run_all(trainers, method, *arguments):
            result = run(trainers, method, *arguments)
            if method is Rank.update:
                method(*beside, *arguments)
                found.append(run(trainers, results))
            return result

        monkeypatch.setattr(RayTrainerGroup, "build", build_all)
        monkeypatch.setattr(RayTrainerGroup, "run", run_all)
        for folder in Path(__file__).parents[:2]:
            monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
        monkeypatch.setenv("VLLM_PYTHON", VLLM_PYTHON)
        where = [f"model.path={player}", f"run.dir={tmp_path}", "eval.tasks=2"]
        with Gradients() as plain:
            command("train", "wordle/qwen3-1.7b", *where, *SMALL_BATCH, *overrides)

        own, calls = found[-1]
        assert len(calls) == 8 and len(own) == 4  # each operator, forward and backward
        assert all(line["groups_with_signal"] for line in read_metrics(tmp_path))
        turns = [t for ep in agentrl.read_episodes(tmp_path) if ep.step == 2 for t in ep.turns]
        assert turns and all(span.version >= 1 for turn in turns for span in turn.versions)
        return own, plain.steps

    return run_recipe


def worst_gap(run):
    return max(max(line["logprob_gap"], line["engine/probe_gap"]) for line in read_metrics(run))


def test_with_context_parallelism_the_gradient_is_the_plain_one(train, tmp_path):
    own, exact = train("trainer.parallel.context=2", "trainer.precision=fp32")
    errors = [
        ((found[name] - gradient).norm() / gradient.norm()).item()
        for found, wanted in zip(own, exact, strict=True)
        for name, gradient in wanted.items()
    ]
    print(f"The worst tensor is off by {max(errors):.1e}, the engine by {worst_gap(tmp_path):.1e}")
    assert max(errors) < 1e-4 and worst_gap(tmp_path) < 1e-4


def test_in_bf16_as_shipped_it_points_the_same_way(train, tmp_path, monkeypatch):
    """This model rounds badly: the plain path in bf16 is 3 to 16% off, by the episodes."""
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as on Ascend
    own, exact = (
        torch.cat([gradient.ravel() for step in steps for gradient in step.values()])
        for steps in train()
    )
    assert torch.cosine_similarity(own, exact, 0) > 0.9 and worst_gap(tmp_path) < 0.05
