"""Each family in the real vLLM, on the CPU."""

import asyncio
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from families import FAMILIES, write_family
from routes import assert_oracles_routing
from safetensors.torch import load_file, save_file
from support import load_oracle, oracle_logprobs, read_metrics
from transformers import AutoModelForImageTextToText, AutoTokenizer
from watching import VLLM_PYTHON

import agentrl
from agentrl.config.training import ModelConfig
from agentrl.engines.protocol import Request, Sampling
from agentrl.engines.vllm.routing import routing_flags
from agentrl.engines.vllm.server import AttachedServer
from agentrl.model.hf.files import open_model
from tests.cluster.test_vllm import as_a_user_starts_it, post
from tests.engines.test_vllm_faults import engine_on

_MROPE = FAMILIES["qwen3_5"]["rope_parameters"] | {"mrope_section": [3, 3, 2]}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [4.0] * 32}
_WIDE = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
# The CPU build has no heads of a size under 64.
SIZES = {kind: {"head_dim": 64} for kind in FAMILIES} | {
    "qwen3_5": {"head_dim": 64, "rope_parameters": _MROPE},
    "qwen3_5_moe": {"head_dim": 64, "rope_parameters": _MROPE},
    "phi3": _WIDE | {"rope_parameters": _LONGROPE},
    "smollm3": _WIDE,
    "granite": _WIDE,
    "deepseek_v3": {"qk_nope_head_dim": 56},
    "deepseek_v3 without YaRN": {"qk_nope_head_dim": 56, "rope_parameters": None},
}
on_request = pytest.mark.skipif(
    not os.environ.get("AGENTRL_TEST_ALL_FAMILIES"), reason="AGENTRL_TEST_ALL_FAMILIES is not set"
)


@pytest.fixture(autouse=True)
def with_the_worker_in_the_engines_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # which starts sooner


@pytest.fixture
def train(recipe, tmp_path):
    def train(model, name, limit=1e-3, **overrides):
        """The probe of each sync, and each step's samples, are held to the trainer's log-probs."""
        run = {"dir": tmp_path / name, "steps": 2}
        settings = {"engine.kind": "vllm", "trainer.lr": 1e-2, "rollout.max_context": 256}
        summary = agentrl.train(
            recipe, model={"path": model}, run=run, eval={"tasks": 0}, **settings | overrides
        )
        for line in read_metrics(run["dir"]):
            assert line["engine/probe_gap"] < limit and line["logprob_gap"] < limit
            assert line["failed"] == 0 and line["grad_norm"] > 0
            assert line.get("trainer/routing_replayed", 1) == 1
            assert line.get("trainer/routing_differed", 0) < 0.05
        return Path(summary["model"])

    return train


def served(folder, log, bf16=False, **flags):
    family = open_model(ModelConfig(path=str(folder))).family
    of_family = family.vllm_flags() | routing_flags(family, replays=True)
    return as_a_user_starts_it(["--model", str(folder)], log, of_family | flags, bf16)


def add_processor(folder):
    """What vLLM needs to take images for Qwen3.5."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"])
    tokenizer.save_pretrained(folder)
    fields = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "merge_size": 2}
    fields["size"] = {"shortest_edge": 1024, "longest_edge": 4096}
    for name, kind in {
        "preprocessor": {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / f"{name}_config.json").write_text(json.dumps(fields | kind))


def test_qwen3_5_trains_and_its_export_is_served_with_its_tower(train, tiny_model, tmp_path):
    add_processor(
        start := write_family(tmp_path / "start", "qwen3_5", tiny_model, **SIZES["qwen3_5"])
    )
    export = train(start, "shared", **{"engine.python": VLLM_PYTHON})
    before, after = (load_file(folder / "model.safetensors") for folder in (start, export))
    assert before.keys() == after.keys()
    for name in before:
        assert torch.equal(before[name], after[name]) == name.startswith(("model.visual.", "mtp."))

    oracle = AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    prompt = np.random.default_rng(0).integers(1, 250, size=140).tolist()
    asked = {"prompt": prompt, "seed": 1, "logprobs": 0, "return_token_ids": True}
    # vLLM does not start if the files lack a tensor of the tower.
    with served(export, tmp_path / "log", language_model_only=False, skip_mm_profiling=True) as url:
        cold, warm = (post(f"{url}/v1/completions", **asked) for _ in range(2))
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
        ids = cold["choices"][0]["token_ids"]
        expected = pytest.approx(oracle_logprobs(oracle, prompt, ids).tolist(), abs=1e-4)
        for answer in (cold, warm):
            assert answer["choices"][0]["logprobs"]["token_logprobs"] == expected

        engine = {"engine.urls": [url], "engine.sync": "broadcast", "engine.bucket_mb": 0.05}
        train(export, "broadcast", **engine, **{"rollout.max_staleness": 1})
        train(export, "lora", **engine, **{"trainer.lora.rank": 4})


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("qwen3_5_moe", "gemma3") else on_request)
        for kind in SIZES
        if kind != "qwen3_5"
    ],
)
def test_an_export_is_served_and_takes_each_transport(kind, train, recipe, tiny_model, tmp_path):
    start = write_family(tmp_path / "start", kind.split()[0], tiny_model, **SIZES[kind])
    run = {"dir": tmp_path / "embedded", "steps": 1}
    export = Path(agentrl.train(recipe, model={"path": start}, run=run, eval={"tasks": 0})["model"])
    if kind == "mistral":  # as it is released
        (export / "params.json").write_text("{}")
        save_file({"norm.weight": torch.ones(32)}, export / "consolidated.safetensors")
    with served(export, tmp_path / "log") as url:
        for sync in ("auto", "files", "broadcast"):
            train(export, sync, **{"engine.urls": [url], "engine.sync": sync})
        if any(".experts." in name for name in load_file(export / "model.safetensors")):
            assert_routing_of_cached_and_interrupted_replies(url, export, tmp_path)


def assert_routing_of_cached_and_interrupted_replies(url, folder, tmp_path):
    prompt = np.random.default_rng(0).integers(1, 250, size=140).tolist()
    requests = [Request(prompt, 60, seed, Sampling(), wants_routing=True) for seed in range(3)]

    async def sample():
        server = type("Attached", (AttachedServer,), {"folder": folder})(url)
        async with engine_on([server], tmp_path) as (engine, _):
            await engine.generate(Request(prompt, 1, 0, Sampling()))
            client = engine._replicas[0].client
            before = await client.tokens_computed()
            replies = asyncio.gather(*map(engine.generate, requests))
            while await client.tokens_computed() == before:
                await asyncio.sleep(0.01)
            await engine.publish(1)
            return await replies, engine.take_counters()

    (replies, counters), oracle = asyncio.run(sample()), load_oracle(folder)
    assert counters.prefilled_tokens < counters.prompt_tokens
    assert any(len(reply.versions) == 2 for reply in replies)
    for reply in replies:
        assert_oracles_routing(oracle, prompt, reply)


def test_a_routers_bias_is_broadcast_in_fp32_among_bf16_weights(train, tiny_model, tmp_path):
    start = write_family(tmp_path / "start", "glm4_moe", tiny_model, **SIZES["glm4_moe"])
    with served(start, tmp_path / "log", bf16=True) as url:
        engine = {"engine.urls": [url], "engine.sync": "broadcast", "trainer.precision": "bf16"}
        train(start, "run", limit=0.1, **engine)
