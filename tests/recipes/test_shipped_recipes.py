"""Every shipped recipe, in a dry run as it stands and for one step at a small size."""

import re
import shutil
from pathlib import Path

import pytest
from families import write_family
from huggingface_hub import constants
from support import MOE, NEEDS_A_SANDBOX, write_lines, write_model

import agentrl
from agentrl import InputError
from agentrl.config.loading import load_recipe, parse_overrides, shipped_recipes
from agentrl.config.placement import place
from agentrl.preflight.dry_run import dry_run
from benchmarks.model_shapes import config_of


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


PAGE = (Path(__file__).parents[2] / "docs/large-recipes.md").read_text()
FOR_A_LAPTOP = re.search(r"on a laptop, `(.*?)`", PAGE)[1]
RECIPES = [
    pytest.param(
        name,
        marks=[NEEDS_A_SANDBOX] if re.match("code/|command/|math/python", name) else [],
        id=name,
    )
    for name in shipped_recipes()
]


def run_one_step(name, tokenizer_from, tmp_path, **more):
    recipe = load_recipe(name)
    kind, fields = ("qwen3_moe", MOE) if re.search(r"-a\d+b", name) else ("qwen3", {"head_dim": 8})
    model = write_model(
        tmp_path / "m", tokenizer_from, kind, max_position_embeddings=4096, **fields
    )
    if "qwen3.5" in name:
        model = write_family(
            tmp_path / "3.5", "qwen3_5", tokenizer_from, max_position_embeddings=4096
        )
        with (model / "chat_template.jinja").open("a") as template:
            template.write("{% if enable_thinking %}<think>{% endif %}")
    small = {
        "model.path": model,
        **parse_overrides(FOR_A_LAPTOP.split()),
        "rollout": {"tasks_per_step": 2, "group_size": 4, "max_turn_tokens": 40, "max_turns": 2},
        "rollout.max_context": 4096,
        "eval": {"tasks": 1, "samples": 2},
        "run": {"dir": tmp_path / "run", "steps": 1},
    }
    rows = write_lines(
        tmp_path / "t.jsonl", [{"prompt": f"{n}+1?", "answer": n + 1} for n in (1, 2)]
    )
    if recipe.tasks.train or recipe.tasks.eval:
        held_out = write_lines(tmp_path / "e.jsonl", [{"prompt": "3+1?", "answer": 4}])
        small["tasks"] = {"train": rows, "eval": held_out}
    if recipe.agent.id == "tool_calling":  # the small model's template has no tools
        small["agent.id"] = "react"
    if recipe.trainer.mini_batch_tasks:
        small["trainer.mini_batch_tasks"] = 1
    if recipe.advantage.overlong_buffer:
        small["advantage.overlong_buffer"] = 8
    with agentrl.Session(name, **small | more) as session:
        groups = session.rollout(keep=lambda group: True)
        for group in groups:  # a random model's episodes often earn alike
            group[0].turns[-1].rewards["first"] = 10
        session.score(groups)
        session.credit(groups)
        line = session.update(groups)
        assert session.finish()["after"]["failed"] == 0
    assert line["failed"] == 0 and line["logprob_gap"] < 0.1
    assert line["grad_norm"] > 0 and line["groups_with_signal"] == len(groups)
    return line


# The others have integration tests, since each needs a Python of its own.
@pytest.mark.parametrize(
    "name", [r for r in RECIPES if not re.match("command/|gaia2/|openenv/|verifiers/", r.id)]
)
def test_one_step(name, tiny_model, tmp_path):
    run_one_step(name, tiny_model, tmp_path)


@pytest.mark.parametrize("name", RECIPES)
def test_a_dry_run(name, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MINI_SWE_AGENT", "/usr/share")  # a dry run starts no agent
    monkeypatch.chdir(tmp_path)
    dry_run(name, {})
    said = capsys.readouterr().out
    assert all(part in said for part in ("estimator:", "trainer on 0", "episodes a step"))
    assert ("each trainer rank" in said) != ("no estimate of memory" in said)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "config", "billions", "device_gib"),
    [
        ("wordle/qwen3-1.7b", "Qwen3-1.7B", 1.7, 32),
        ("gaia2/qwen3-4b", "Qwen3-4B", 4.0, 64),
        ("math/dapo-qwen3-8b", "Qwen3-8B", 8.2, 64),
        ("math/dapo-qwen3-32b", "Qwen3-32B", 32.8, 64),
        ("math/dapo-qwen3-30b-a3b", "Qwen3-30B-A3B", 30.5, 64),
    ],
)
def test_the_estimate_needs_only_the_config(
    real_data, tmp_path, capsys, monkeypatch, name, config, billions, device_gib
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(real_data / f"configs/{config}.json", tmp_path / "config.json")
    dry_run(name, {"model.path": tmp_path, "cluster.device": "npu"})
    said = capsys.readouterr().out
    parameters = int(re.search(r"([\d,]+) parameters", said)[1].replace(",", ""))
    assert round(parameters / 1e9, 1) == billions  # as on the models' cards
    total, weights = map(float, re.search(r"rank: ([\d.]+) GiB \(weights ([\d.]+)", said).groups())
    ranks = load_recipe(name).trainer.parallel.ranks
    assert weights == round(4 * parameters / ranks / 2**30, 1) and total < device_gib
    if "a3b" in name:
        shared = {"model.path": tmp_path, "cluster.placement": None, "rollout.max_staleness": 0}
        with pytest.raises(InputError, match="transposes"):
            dry_run(name, shared | {"cluster.device": "npu"})
    with pytest.raises(InputError, match="does not divide the model's"):
        dry_run(name, {"model.path": tmp_path, "trainer.parallel.tensor": 3, "cluster": None})


def test_the_235b_recipe_fits_and_weights_past_the_engines_share_are_refused(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config_of("Qwen3-235B-A22B").save_pretrained(tmp_path)
    name, here = "math/dapo-qwen3-235b-a22b", {"model.path": tmp_path}
    dry_run(name, here | {"cluster.device": "npu"})
    said = capsys.readouterr().out
    assert "235,093,634,560 parameters" in said and "does not fit" not in said
    assert "vLLM server on 128-159" in said and "(weights 13.7," in said
    shared = {"cluster.placement": None, "rollout.max_staleness": 0, "cluster.device": "cuda"}
    for changes, refusal in [
        ({"engine.tensor_parallel": 8}, r"54\.7 are weights\. Its share is 0\.8 of a device of 64"),
        (shared | {"engine": {"tensor_parallel": 8, "memory_share": None}}, r"share is 0\.5 "),
    ]:
        with pytest.raises(InputError, match=refusal):
            dry_run(name, here | changes)


def placed(placement, device="npu", **overrides):
    engine = {"kind": "vllm", "python": "python", "tensor_parallel": 2}
    recipe = {"model": {"path": "m"}, "engine": engine, "cluster": {"placement": placement}}
    found = place(load_recipe(recipe, {"trainer.parallel.fsdp": 4} | overrides), device)
    return found.trainer, found.servers, found.colocated


def test_placements():
    shared = ([0, 1, 2, 3], [[0, 1], [2, 3]], True)
    assert placed({"trainer, engine": "all"}) == placed(None) == shared
    for sync in ("shared_memory", "broadcast", "files"):
        assert placed(None, **{"engine.sync": sync}) == shared
    assert placed({"trainer": "0-2, 5", "engine": "6-7"}) == ([0, 1, 2, 5], [[6, 7]], False)
    apart = ([0, 1, 2, 3], [[4, 5]], False)
    assert placed(None, **{"rollout.max_staleness": 1}) == placed(None, "cpu") == apart


@pytest.mark.parametrize(
    ("placement", "overrides", "said"),
    [
        ({"actor": "all"}, {}, "Choose from: engine, trainer"),
        ({"trainer": "0-1"}, {}, "2 devices, but trainer.parallel has 4"),
        ({"trainer": "3-0"}, {}, "cannot read '3-0'"),
        ({"trainer": "0-2,2"}, {}, "each device once"),
        ({"engine": "4-6"}, {}, "does not fit"),
        ({"trainer": "all", "trainer,engine": "all"}, {}, "placed twice"),
        ({"trainer,engine": "all"}, {"rollout.max_staleness": 1}, "devices of its own"),
    ],
)
def test_a_wrong_placement(placement, overrides, said):
    with pytest.raises(InputError, match=said):
        placed(placement, **overrides)
