"""The default micro-batch follows the device's memory. tests/npu compares the bytes with traces."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

from agentrl import InputError
from agentrl.config.loading import load_recipe
from agentrl.model.families import family_of
from agentrl.preflight.dry_run import dry_run
from agentrl.preflight.memory_estimate import TrainerEstimate
from agentrl.trainer.memory import RESERVE, free_bytes
from benchmarks.model_shapes import config_of

GIB = 2**30


def estimate(capacity, name="math/dapo-qwen3-32b", kind="npu", context=4096, **trainer):
    recipe = load_recipe(name, {"trainer": trainer})
    return TrainerEstimate.of(
        recipe, family_of(config_of(recipe.model.path)), kind, context, False, capacity
    )


def test_it_is_the_largest_that_fits_beside_the_reserve():
    found = {size: estimate(size * GIB) for size in (36, 40, 64, 141)}
    tokens = [each.micro_batch_tokens for each in found.values()]
    assert 4096 < tokens[0] < tokens[1] < tokens[2] == tokens[3] == 16384
    for size in (36, 40):
        larger = estimate(size * GIB, micro_batch_tokens=found[size].micro_batch_tokens + 1024)
        used, too_much = (sum(each.parts.values()) for each in (found[size], larger))
        assert used <= (1 - RESERVE) * size * GIB < too_much


def test_the_recipes_own_size_and_a_cpus_do_not_follow_it():
    assert estimate(8 * GIB, micro_batch_tokens=50_000).micro_batch_tokens == 50_000
    assert estimate(None, kind="cpu", context=100).micro_batch_tokens == 2048
    assert estimate(None, kind="cpu", context=5000).micro_batch_tokens == 10_000


def test_what_torch_has_cached_counts_as_free(monkeypatch):
    device = SimpleNamespace(
        mem_get_info=lambda _: (30, 100),
        memory_reserved=lambda _: 50,
        memory_allocated=lambda _: 10,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    assert free_bytes(torch.device("cuda")) == 70 - 100 * RESERVE


def test_a_dry_run_fails_after_its_report_if_the_trainer_does_not_fit(tmp_path, capsys):
    config_of("Qwen3-32B").save_pretrained(tmp_path)
    name, here = "math/dapo-qwen3-32b", {"model.path": tmp_path, "cluster.device": "npu"}
    with pytest.raises(InputError, match=r"does not fit: try trainer\.activation_checkpointing"):
        dry_run(name, here | {"trainer.activation_checkpointing": False})
    said = capsys.readouterr().out
    assert re.search(r"64 GiB \(assumed.*\s+15% stays in reserve, which leaves 54.4", said)
    assert re.search("go by memory handles .*, or else shared memory .*, or else broadcast", said)
    dry_run(name, here | {"engine.sync": "broadcast"})
    assert "device, or else broadcast" in capsys.readouterr().out
    dry_run(name, here | {"trainer.offload.optimizer": True})
    assert "on the host: 7.6 GiB (AdamW 7.6)" in capsys.readouterr().out


@pytest.mark.parametrize("size", ["1.7B", "4B", "8B", "32B", "30B-A3B"])
def test_the_shapes_are_the_published_ones(real_data, size):
    published = json.loads((real_data / f"configs/Qwen3-{size}.json").read_text())
    config = config_of(f"Qwen3-{size}")
    for name, value in published.items():
        if name.endswith(("_size", "_heads", "hidden_layers", "_experts", "_tok", "_embeddings")):
            assert getattr(config, name) == value, name
