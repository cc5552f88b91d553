"""The real vLLM, on the CPU."""

import asyncio
import json
import os
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
from exports import trained_export
from plugins import Vowels
from support import load_oracle, oracle_logprobs, read_metrics
from watching import VLLM_PYTHON, running

import agentrl
from agentrl.config.engine import EngineConfig
from agentrl.engines.protocol import Request, Sampling
from agentrl.engines.vllm.client import Client
from agentrl.engines.vllm.launch import EXTENSION_FOLDER, plan_launch
from agentrl.engines.vllm.server import AttachedServer
from agentrl.episode import played_turns
from agentrl.preflight.doctor.api import doctor
from agentrl.processes import Guarded, free_port
from tests.engines.test_vllm_faults import engine_on


@contextmanager
def as_a_user_starts_it(arguments, log, of_family=None, bf16=False):
    launch = plan_launch(
        EngineConfig(kind="vllm", python=VLLM_PYTHON), "", 256, "cpu", bf16, False, of_family
    )
    path = f"{Path(VLLM_PYTHON).parent}:{os.environ['PATH']}"
    variables = launch.variables | {
        "PYTHONPATH": f"{EXTENSION_FOLDER}:{os.environ['PYTHONPATH']}",
        "PATH": path,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    where = ["--host", "127.0.0.1", "--port", str(port := free_port())]
    # With the checkpoint's own sampling settings as its defaults.
    server = Guarded(
        [*launch.command, *where, "--generation-config", "auto", *arguments], variables, log
    )
    try:
        while True:
            assert server.running, server.output()
            with suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop()


@pytest.fixture(scope="module")
def url(player, tmp_path_factory):
    with as_a_user_starts_it(
        ["--model", str(player)], tmp_path_factory.mktemp("vllm") / "log"
    ) as url:
        yield url


@pytest.fixture
def attached(url, player):
    class Attached(AttachedServer):
        folder = player

    return [Attached(url)]


def test_a_served_teacher_credits_as_one_in_the_trainer_does(url, player, tiny_model, wordle):
    """It comes first, since it needs the server's own weights."""
    wordle["model"]["path"], found = str(tiny_model), []
    for where in {"url": f"{url}/v1"}, {}:
        distill = {"model": str(player), "hint": "{{ info.gold_reply }}", **where}
        with agentrl.Session(wordle, distill=distill) as session:
            session.score(groups := session.rollout())
        found.append([x for t in played_turns(groups) for x in t.columns["advantage/distill"]])
    assert np.std(found[0]) > 0.5 and np.allclose(*found, atol=1e-3)


def test_evaluation_and_doctor_through_a_server(url, wordle, capsys):
    """It comes early, since later tests replace the server's weights."""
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
        {"rollout.max_staleness": 1, "rollout.branching.roots": 2, "advantage.estimator": "igpo"},
        {"rollout.max_staleness": 1, "engine.sync": "files"},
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


def test_progress_shows_in_mid_reply_and_a_pause_aborts_a_request_that_came_after_it(
    attached, tmp_path, monkeypatch
):
    sample, reasons = Client.sample, []

    async def late(client, *arguments):
        while not reasons and not (await client._request("GET", "/is_paused"))["is_paused"]:
            await asyncio.sleep(0.01)
        reasons.append((stretch := await sample(client, *arguments)).finish_reason)
        return stretch

    async def run():
        async with engine_on(attached, tmp_path) as (engine, change):
            monkeypatch.setattr(Client, "sample", late)
            reply = asyncio.create_task(engine.generate(Request([1, 2], 250, 0, Sampling())))
            change()
            await engine.publish(1)
            counts = set()
            while not reply.done():
                counts.add(await engine._replicas[0].client.tokens_computed())
            return reply.result(), counts

    reply, counts = asyncio.run(run())
    assert reasons == ["abort", "length"] and reply.versions == [(250, 1)]
    assert len(counts) > 2  # before it, after it, and at least once between


def test_an_empty_folder_is_refused_and_the_server_lives(attached, tmp_path):
    async def run():
        async with engine_on(attached, tmp_path, sync="files") as (engine, _):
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


def test_a_stream_that_breaks_within_a_layer_does_not_spoil_the_next(
    attached, tmp_path, monkeypatch
):
    """vLLM keeps a layer's first tensors until the rest come."""

    def until_the_first_keys(tensors):
        for name, tensor in tensors:
            if "v_proj" in name:
                raise RuntimeError("the rank fails")
            yield name, tensor

    async def run():
        async with engine_on(attached, tmp_path, bucket_mb=0.001) as (engine, change):
            model = engine.sync._weights.trainers.rank.model
            real = model.whole_tensors
            with monkeypatch.context() as patch, pytest.raises((RuntimeError, agentrl.RunError)):
                patch.setattr(model, "whole_tensors", lambda to: until_the_first_keys(real(to)))
                await engine.publish(1)
            change(1.5, "layers.0.attention.qkv_linear.wv.weight")
            await engine.publish(1)
            assert engine.take_counters().probe_gap < 1e-4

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


def post(url, **body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def test_its_own_server_obeys_the_run_alone_and_its_export_is_served_alike(
    recipe, tiny_model, tmp_path, monkeypatch
):
    """The run's probe holds vLLM to the trainer's RoPE, which vLLM does not read by this name."""
    monkeypatch.setenv("VLLM_API_KEY", "meant-for-the-judge")
    listening, statuses = [], []

    class Prying(Vowels):
        def reset(self, *, seed=None, options=None):
            for child in psutil.Process().children(recursive=True) if not listening else ():
                if child not in earlier:
                    listening.extend(
                        c.laddr for c in child.net_connections() if c.status == "LISTEN"
                    )
                    words = child.cmdline()
                    for route in ("pause", "sleep", "collective_rpc") if "--port" in words else ():
                        with pytest.raises(urllib.error.HTTPError) as refusal:
                            post(f"http://127.0.0.1:{words[words.index('--port') + 1]}/{route}")
                        statuses.append(refusal.value.code)
            return super().reset(seed=seed, options=options)

    earlier = psutil.Process().children(recursive=True)
    engine = {"kind": "vllm", "python": VLLM_PYTHON, "flags": {"disable_log_stats": False}}
    recipe |= {"engine": engine, "env": {"id": Prying}}
    export = trained_export(
        recipe, tiny_model, tmp_path, rope={"attention_factor": 1.5}, head_dim=64
    )
    assert set(statuses) == {401} and {address.ip for address in listening} == {"127.0.0.1"}

    with as_a_user_starts_it(["--model", export.folder], tmp_path / "log") as url:
        asked = {"prompt": export.ids, "max_tokens": 5, "prompt_logprobs": 0}
        (choice,) = post(f"{url}/v1/completions", **asked, allowed_token_ids=[export.stop])[
            "choices"
        ]
    found = [
        each[str(token)]["logprob"]
        for each, token in zip(choice["prompt_logprobs"][1:], export.ids[1:], strict=True)
    ]
    assert found[-len(export.logprobs) :] == pytest.approx(export.logprobs, abs=1e-3)
    assert choice["finish_reason"] == "stop"
