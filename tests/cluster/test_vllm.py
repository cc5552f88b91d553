"""The real vLLM, on the CPU."""

import asyncio
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support import load_oracle, oracle_logprobs, read_metrics
from watching import VLLM_PYTHON, running

import agentrl
from agentrl.config.engine import EngineConfig
from agentrl.engines.protocol import Request, Sampling
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.launch import plan_launch
from agentrl.engines.vllm.server import AttachedServer, LocalServer
from agentrl.preflight.api import doctor
from tests.engines.test_vllm_faults import engine_on


@pytest.fixture(scope="module")
def url(player, tmp_path_factory):
    """Started as a user might: with the checkpoint's own sampling settings as its defaults."""
    config = EngineConfig(kind="vllm", python=VLLM_PYTHON)
    launch = plan_launch(config, str(player), 256, "cpu", bf16=False, colocated=False)
    launch = replace(launch, command=[*launch.command, "--generation-config", "auto"])
    server = LocalServer(launch, [], tmp_path_factory.mktemp("vllm") / "log")
    try:
        address = server.start()
        while True:
            assert server.death() is None, server.death()
            with suppress(OSError):
                urllib.request.urlopen(f"{address}/health").close()
                break
            time.sleep(0.5)
        yield address
    finally:
        server.stop()


@pytest.fixture
def attached(url, player):
    class Attached(AttachedServer):
        folder = player

    return [Attached(url)]


def test_evaluation_and_doctor_through_a_server(url, wordle, capsys):
    """It comes first, since the other tests replace the server's weights."""
    wordle |= {"engine": {"kind": "vllm", "urls": [url]}, "eval": {"tasks": 4}}
    assert agentrl.evaluate(wordle)["failed"] == 0
    doctor(wordle, {})
    said = capsys.readouterr().out
    assert "FAIL" not in said
    for part in ("torchtitan 0.3.0", "attention in fp32", "gloo on 2 ranks", "sync: probe gap"):
        assert part in said
    with pytest.raises(agentrl.InputError, match="Training has replaced the weights"):
        agentrl.evaluate(wordle)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"rollout.max_staleness": 1},
        {"engine.sync": "broadcast", "engine.bucket_mb": 0.05},
        {"engine.sync": "broadcast", "rollout.max_staleness": 2},
        {"trainer.lora.rank": 4, "trainer.lr": 1e-2, "engine.bucket_mb": 0.05},
    ],
    ids=str,
)
def test_three_steps_of_wordle(url, wordle, tmp_path, monkeypatch, overrides):
    real, probes = Client.logprobs_of, []

    async def recorded(client, ids, salt):
        probes.append((ids, await real(client, ids, salt)))
        return probes[-1][1]

    monkeypatch.setattr(Client, "logprobs_of", recorded)
    wordle |= {"engine": {"kind": "vllm", "urls": [url]}, "eval": {"tasks": 2}}
    agentrl.train(wordle, **overrides)

    assert len(probes) == 4
    for (_, old), (_, new) in pairwise(probes):
        assert np.abs(np.subtract(old, new)).max() > 1e-2
    ids, last = probes[-1]
    expected = oracle_logprobs(load_oracle(tmp_path / "run/model"), ids[:1], ids[1:])
    assert last == pytest.approx(expected.tolist(), abs=1e-3)
    metrics = read_metrics(tmp_path / "run")
    for line in metrics:
        assert line["engine/probe_gap"] < 1e-3 and line["logprob_gap"] < 1e-3
        # Step 1 is always played by the weights that it trains, so it has tokens to compare.
        if line["step"] == 1 or line["staleness_max"] == 0:
            assert 0 < line["logprob_gap_max"] < 1e-3
        assert line["failed"] == 0 and line["grad_norm"] > 0
    assert max(m["staleness_max"] for m in metrics) == overrides.get("rollout.max_staleness", 0)


@pytest.mark.parametrize("temperature", [0.6, 1, 1.5])
@pytest.mark.parametrize("truncation", [{}, {"top_k": 20, "top_p": 0.9, "min_p": 0.01}])
def test_the_gap_is_small_and_the_first_ratio_is_1(url, wordle, tmp_path, temperature, truncation):
    rollout = {"temperature": temperature, **truncation}
    agentrl.train(wordle, engine={"kind": "vllm", "urls": [url]}, rollout=rollout, run={"steps": 1})
    (line,) = read_metrics(tmp_path / "run")
    assert line["logprob_gap_max"] < 1e-3 and line["ratio"] == 1 and line["failed"] == 0
    assert line["engine_weight"] == pytest.approx(1, abs=1e-3)


def test_every_sampling_field_is_ours(attached, tmp_path):
    async def run():
        async with engine_on(attached, tmp_path) as (engine, _):

            async def sample(seed=0, prompt=(399, 5, 5), **fields):  # 399 is past the tokenizer
                return await engine.generate(Request(prompt, 24, seed, Sampling(**fields)))

            hot = [(await sample(seed, temperature=3)).ids for seed in (0, 0, 1)]
            assert hot[0] == hot[1] != hot[2]  # the checkpoint's top-k of 1 would make all equal
            greedy = await sample(temperature=0)
            assert len(greedy.ids) == 24 and greedy.finish_reason == "length"
            assert len(set(greedy.ids)) < len(
                set((await sample(temperature=0, repetition_penalty=5)).ids)
            )
            stopped = await sample(temperature=3, stop_ids=frozenset({hot[0][5], 398}))
            assert stopped.ids == hot[0][: hot[0].index(hot[0][5]) + 1]
            assert stopped.finish_reason == "stop"
            stopped = await sample(temperature=3, stop_strings=tuple("aeiou"))
            assert (
                stopped.finish_reason == "stop" and len(stopped.ids) == len(stopped.logprobs) < 24
            )

    asyncio.run(run())


def test_an_update_while_a_request_runs_on_a_cached_prompt(attached, player, tmp_path):
    prompt = np.random.default_rng(0).integers(1, 300, size=140).tolist()

    async def run():
        async with engine_on(attached, tmp_path) as (engine, change):
            for seed in range(2):
                await engine.generate(Request(prompt, 1, seed, Sampling()))
            assert engine.take_counters().prefilled_tokens < 2 * len(prompt)
            crowd = [Request(prompt, 110, seed, Sampling()) for seed in range(16)]
            replies = asyncio.gather(*map(engine.generate, crowd))
            await asyncio.sleep(0.3)
            weights = engine.sync._weights.trainers.rank.model
            models = [load_oracle(player), load_oracle(player)]
            models[0].load_state_dict(dict(weights.whole_tensors(models[0].dtype)), strict=False)
            change(1.5, "layers.0.attention.qkv_linear.wv.weight")  # which changes what is cached
            models[1].load_state_dict(dict(weights.whole_tensors(models[0].dtype)), strict=False)
            await engine.publish(1)
            return models, await replies

    models, replies = asyncio.run(run())
    assert any(len(reply.versions) == 2 for reply in replies)
    for reply in replies:
        by_version = [oracle_logprobs(model, prompt, reply.ids).tolist() for model in models]
        versions = [span.version for span in reply.versions for _ in range(span.length)]
        expected = [by_version[version][i] for i, version in enumerate(versions)]
        assert len(expected) == 110 and reply.logprobs == pytest.approx(expected, abs=1e-3)


def test_an_empty_folder_is_refused_and_the_server_lives(attached, tmp_path):
    async def run():
        async with engine_on(attached, tmp_path) as (engine, _):
            engine.sync._weights = Idle(engine.sync._weights)
            with pytest.raises(agentrl.RunError, match=r"embed_tokens\.weight is missing"):
                await engine.publish(1)
            reply = await engine.generate(Request([1, 2], 3, 0, Sampling()))
            assert reply.versions == [(3, 0)]

    class Idle:
        def __init__(self, weights):
            self.logprobs_of = weights.logprobs_of

        async def write(self, folder):
            pass

    asyncio.run(run())


def test_killing_the_server_loses_no_task_and_killing_the_run_leaves_no_process(wordle, tmp_path):
    wordle |= {"engine": {"kind": "vllm", "python": VLLM_PYTHON}}
    wordle["rollout"]["max_staleness"], wordle["run"]["steps"] = 1, 1000
    with running(wordle) as run:
        run.wait_for_step(2)
        _guard, server, *_ = run.named("vllm.entrypoints")
        server.kill()
        run.wait_for_step(last := run.steps + 4)
        run.process.kill()
        assert len(run.seen) >= 6 and run.survivors() == []
    metrics = read_metrics(run.folder)[:last]
    assert sum(line["engine/restarts"] for line in metrics) == 1
    assert all(line["logprob_gap"] < 1e-3 for line in metrics)
    episodes = [ep for ep in agentrl.read_episodes(run.folder) if ep.step <= last and not ep.failed]
    assert Counter(episode.group for episode in episodes) == dict.fromkeys(range(2 * last), 8)
