"""Faults that a real vLLM cannot be made to show. tests/integration has the real one."""

import asyncio
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from itertools import count

import pytest
import torch
from aiohttp import web
from fake_vllm import FakeVllm
from ranks import make_rank
from safetensors.torch import load_file, save_file
from support import MOE, load_oracle, oracle_logprobs, read_metrics, write_model
from transformers import AutoConfig

import agentrl
from agentrl import InputError, RunError
from agentrl.config.engine import EngineConfig
from agentrl.config.loading import load_recipe
from agentrl.config.loss import LossConfig
from agentrl.engines.protocol import Request, Sampling
from agentrl.engines.vllm import replica
from agentrl.engines.vllm.engine import VllmEngine
from agentrl.engines.vllm.launch import plan_launch
from agentrl.engines.vllm.sync import WeightSender
from agentrl.model.devices.compute import ComputeThread
from agentrl.model.families import family_of
from agentrl.run import launcher
from agentrl.trainer.group_weights import GroupWeights
from agentrl.trainer.rank import LocalTrainerGroup

VLLM = {"kind": "vllm", "python": "fake"}
PROMPT = [5, 6, 7]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def servers(monkeypatch, recipe):
    """Those that a run starts. Set `.options` for them beforehand."""

    class Started(list):
        options = {}  # noqa: RUF012

    def fake(launch, devices, log):
        folder = launch.command[launch.command.index("--model") + 1]
        started.append(FakeVllm(folder, **started.options))
        return started[-1]

    started, recipe["engine"] = Started(), dict(VLLM)
    monkeypatch.setattr(launcher, "LocalServer", fake)
    return started


@asynccontextmanager
async def engine_on(servers, tmp_path, decode=str, weights=GroupWeights, **options):
    """An engine at version 0, and a function that changes the trainer's weights."""
    config, rank = EngineConfig(**VLLM | options), make_rank(servers[0].folder, {}, LossConfig())
    with ComputeThread() as compute:
        async with aclosing(VllmEngine(config, servers, decode, 256)) as engine:
            source = weights(LocalTrainerGroup(rank), compute, config, torch.float32)
            engine.sync = WeightSender(source, config, tmp_path / "sync", list(range(9)), 0.01)
            await engine.publish(0)
            yield (
                engine,
                lambda by=1.3, name="norm.weight": rank.model.weights()[name].data.mul_(by),
            )


def request(tokens=4, group=None, seed=0, **sampling):
    return Request(PROMPT, tokens, seed, Sampling(**sampling), group)


def trained_episodes(recipe):
    return [ep for ep in agentrl.read_episodes(recipe["run"]["dir"]) if ep.split == "train"]


@pytest.mark.parametrize(
    ("kind", "fields", "trainer"),
    [
        ("qwen2", {"tie_word_embeddings": True}, {"offload": {"reference": True}}),
        ("qwen3", {"head_dim": 8}, {"lora": {"rank": 2}}),
        ("qwen3_moe", MOE, {}),
    ],
)
def test_update_sleep_and_wake(servers, recipe, tiny_model, tmp_path, kind, fields, trainer):
    recipe["model"]["path"] = write_model(tmp_path / "m", tiny_model, kind, **fields)
    recipe["rollout"] |= {"tasks_per_step": 1, "max_turns": 1}
    recipe |= {"cluster": {"placement": {"trainer,engine": "all"}}, "loss": {"kl": 0.1}}
    agentrl.train(recipe, run={"steps": 3}, trainer=trainer, engine={"bucket_mb": 0.001})
    for line in read_metrics(recipe["run"]["dir"]):
        assert line["logprob_gap"] < 1e-4 and line["engine/probe_gap"] < 1e-4
    routes = Counter(route for route, _ in servers[0].calls)
    assert routes["/sleep"] >= 4 and routes["/wake_up"] == 2 * routes["/sleep"]
    assert not list((tmp_path / "run").glob(".*.partial"))


def test_weights_travel_through_the_sync_folder_and_leave_it_empty(servers, recipe, tmp_path):
    agentrl.train(recipe, engine={"sync_dir": tmp_path / "quick"}, eval={"tasks": 0})
    calls = [str(body) for route, body in servers[0].calls if route == "/collective_rpc"]
    assert any(str(tmp_path / "quick") in call for call in calls)
    assert not list((tmp_path / "quick").rglob("*.safetensors"))


def test_a_broadcast_of_experts_larger_than_a_bucket(servers, recipe, tiny_model, tmp_path):
    recipe["model"]["path"] = write_model(tmp_path / "m", tiny_model, "qwen3_moe", **MOE)
    agentrl.train(recipe, engine={"sync": "broadcast", "bucket_mb": 0.001, "replicas": 2})
    trained = load_oracle(tmp_path / "run/model").state_dict()
    assert not torch.equal(trained["lm_head.weight"], load_oracle(tmp_path / "m").lm_head.weight)
    for server in servers:
        assert all(torch.equal(w, trained[n]) for n, w in server.model.state_dict().items())


def drop(tensors):
    del tensors["model.norm.weight"]


def rename(tensors):
    tensors["model.final_norm.weight"] = tensors.pop("model.norm.weight")


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (drop, r"model\.norm\.weight is missing"),
        (lambda t: t.update(surplus=torch.zeros(1)), "surplus is not in the manifest"),
        (rename, r"model\.norm\.weight is missing; model\.final_norm\.weight is not in"),
        (lambda t: t.update({"model.norm.weight": torch.zeros(3)}), r"has shape \[3\]"),
        (dict.clear, r"embed_tokens\.weight is missing"),
    ],
)
def test_a_wrong_update_fails_by_name_and_harms_nothing(tiny_model, tmp_path, spoil, said):
    writes = count()

    class Spoiling(GroupWeights):
        async def write(self, folder):
            await super().write(folder)
            if next(writes):
                spoil(tensors := load_file(file := folder / "model.safetensors"))
                file.unlink()
                if tensors:
                    save_file(tensors, file)

    async def run():
        async with engine_on([FakeVllm(tiny_model)], tmp_path, weights=Spoiling, sync="files") as (
            engine,
            change,
        ):
            before = await engine.generate(request())
            change()
            with pytest.raises(RunError, match=said):
                await engine.publish(1)
            assert await engine.generate(request()) == before  # and still version 0

    asyncio.run(run())


@pytest.mark.parametrize(
    ("answer", "by", "said"),
    [
        (None, 1.3, "gave no receipt"),
        ({"results": [{"result": 3}]}, 1.3, "took 3 of 25 tensors"),
        ({"results": [{"result": 25}]}, 1.3, "log-probs are unchanged"),
        (
            {"results": [{"result": 25}]},
            1.002,
            "log-probs are unchanged",
        ),  # within the gap's limit
    ],
)
def test_an_engine_that_answers_200_and_changes_nothing(tiny_model, tmp_path, answer, by, said):
    async def run():
        async with engine_on([server := FakeVllm(tiny_model)], tmp_path, sync="files") as (
            engine,
            change,
        ):
            server.fault = lambda route, body: (
                web.json_response(answer) if body and body.get("method") == "agentrl_load" else None
            )
            change(by)
            with pytest.raises(RunError, match=said):
                await engine.publish(1)
            with pytest.raises(TimeoutError):  # it serves under neither version
                await asyncio.wait_for(engine.generate(request()), 0.2)

    asyncio.run(run())


def test_a_server_with_another_model_is_refused(tiny_model, recipe, tmp_path):
    server = FakeVllm(write_model(tmp_path / "other", tiny_model, head_dim=8))
    try:
        with pytest.raises(RunError, match="vocab_size is 400"):
            agentrl.train(recipe, engine={"kind": "vllm", "urls": [server.start()]})
    finally:
        server.stop()


def test_a_wide_gap_stops_the_run_before_the_update_and_keeps_the_steps(servers, recipe):
    def drift(route, body):
        if body and "logprobs" in body and len(servers[0].samples()) == 9:  # in step 2
            servers[0].model.model.norm.weight.data.mul_(2)

    servers.options, recipe["eval"], recipe["rollout"]["max_turns"] = (
        {"fault": drift},
        {"tasks": 0},
        1,
    )
    with pytest.raises(RunError, match=r"(?s)Step 2: .*max_logprob_gap.*likely causes"):
        agentrl.train(recipe)
    servers.options = {}
    agentrl.train(recipe)
    assert len(servers[1].samples()) == 8
    assert [line["step"] for line in read_metrics(recipe["run"]["dir"])] == [1, 2]


def test_a_group_stays_on_one_replica_and_new_groups_go_to_the_least_loaded(tiny_model, tmp_path):
    slow, quick = FakeVllm(tiny_model, token_seconds=0.05), FakeVllm(tiny_model)

    async def run():
        async with engine_on([slow, quick], tmp_path, max_requests=3) as (engine, _):
            crowd = asyncio.gather(*(engine.generate(request(8, "a", i)) for i in range(8)))
            await asyncio.sleep(0)
            for group in "bcd":
                await engine.generate(request(1, group, seed=100))
            await crowd
            await engine.generate(request(1, "a", seed=8))

    asyncio.run(run())
    assert sorted(body["seed"] for body in slow.samples()) == list(range(9))
    assert [body["seed"] for body in quick.samples()] == [100] * 3
    assert slow.most_busy == 3


def test_seeds_are_new_for_each_turn_and_the_same_on_a_rerun(servers, recipe):
    runs = []
    for _ in range(2):
        shutil.rmtree(recipe["run"]["dir"], ignore_errors=True)
        agentrl.train(recipe, engine={"replicas": 2}, rollout={"group_size": 8}, eval={"tasks": 0})
        assert all(server.samples() for server in servers)
        runs.append(sorted(body["seed"] for server in servers for body in server.samples()))
        servers.clear()
    assert runs[0] == runs[1] and len(set(runs[0])) == len(runs[0]) >= 32


def test_requests_can_go_without_seeds(servers, recipe):
    agentrl.train(recipe, engine={"seed_requests": False}, eval={"tasks": 0})
    assert {body["seed"] for body in servers[0].samples()} == {None}


def test_errors_and_hangs_are_retried_but_a_refusal_is_not(tiny_model, tmp_path):
    nonsense = {"choices": [{"token_ids": [1, 2], "finish_reason": "stop"}]}
    script = []

    def fault(route, body):
        return script.pop(0)() if script and body and "logprobs" in body else None

    async def run():
        async with engine_on([FakeVllm(tiny_model, fault)], tmp_path, timeout=2) as (engine, _):
            expected = await engine.generate(request())
            script.append(lambda: web.Response(status=503))
            script.extend([lambda: asyncio.sleep(60), lambda: web.json_response(nonsense)])
            assert await engine.generate(request()) == expected
            counters = engine.take_counters()
            assert (counters.retries, counters.restarts) == (2, 1)  # one for the silence
            script.extend([lambda: web.Response(status=400, text="too long")] * 2)
            with pytest.raises(RunError, match="400: too long"):
                await engine.generate(request())
            assert len(script) == 1

    asyncio.run(run())


@pytest.mark.parametrize(("computes", "restarts"), [(True, 0), (False, 1)])
def test_a_slow_reply_is_no_timeout_while_the_server_computes(
    tiny_model, tmp_path, monkeypatch, computes, restarts
):
    monkeypatch.setattr(replica, "_WATCH_SECONDS", 0.05)
    looks = []

    async def fault(route, body):
        if route == "/metrics":
            looks.append(time.monotonic())
            tokens = float(len(looks) if computes else 7)
            return web.Response(text=f'vllm:generation_tokens_total{{engine="0"}} {tokens}\n')
        while body and "logprobs" in body and server.starts == 1:
            if computes and looks and looks[-1] > looks[0] + 2.5:
                break
            await asyncio.sleep(0.01)

    async def run():
        async with engine_on([server], tmp_path, timeout=2) as (engine, _):
            assert len((await engine.generate(request())).ids) == 4
            assert engine.take_counters().restarts == restarts

    server = FakeVllm(tiny_model, fault)
    asyncio.run(run())
    assert len(server.samples()) == 1 + restarts


def test_a_server_that_comes_back_talking_nonsense_fails_the_requests(tiny_model, tmp_path):
    def fault(route, body):
        if server.starts > 1 and route == "/v1/completions":
            return web.json_response({"choices": []})

    async def run():
        async with engine_on([server], tmp_path) as (engine, _):
            await asyncio.to_thread(server.stop)
            with pytest.raises(RunError, match="gave no log-probs"):
                await engine.generate(request())

    server = FakeVllm(tiny_model, fault)
    asyncio.run(run())


def test_an_update_interrupts_a_reply_which_goes_on_with_the_new_weights(tiny_model, tmp_path):
    server = FakeVllm(tiny_model, token_seconds=0.01)

    async def interrupted(engine, change, version, **sampling):
        reply = asyncio.create_task(engine.generate(request(200, **sampling)))
        while not server.busy:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)
        change()
        await engine.publish(version)
        return await reply

    def decode(ids):
        return "." * len(ids)

    async def run():
        async with engine_on([server], tmp_path, decode) as (engine, change):
            old = load_oracle(tiny_model)
            old.load_state_dict(server.model.state_dict())
            reply = await interrupted(engine, change, 1)
            (first, zero), (second, one) = reply.versions
            assert (zero, one, first + second, reply.finish_reason) == (0, 1, 200, "length")
            before, after = (oracle_logprobs(m, PROMPT, reply.ids) for m in (old, server.model))
            expected = torch.cat([before[:first], after[first:]]).tolist()
            assert reply.logprobs == pytest.approx(expected, abs=1e-4)
            # A stop string that only the two stretches together spell.
            reply = await interrupted(engine, change, 2, stop_strings=("." * 198,))
            assert (len(reply.ids), len(reply.logprobs), reply.finish_reason) == (198, 198, "stop")
            assert sum(span.length for span in reply.versions) == 198

    asyncio.run(run())


@pytest.mark.parametrize(
    ("sync", "replicas", "route"),
    [(sync, 1, "/v1/completions") for sync in ("auto", "files", "broadcast")]
    + [(sync, 2, "/pause") for sync in ("auto", "files", "broadcast")],
)
def test_a_replica_that_dies_comes_back_with_the_current_weights(
    servers, recipe, sync, replicas, route
):
    async def die_once(called, body):
        syncs = sum(each == "/resume" for each, _ in servers[0].calls)
        if (
            called == route
            and syncs == 2
            and servers[0].starts == 1
            and (called, body) == servers[0].calls[-1]
        ):
            servers[0].kill()
            await asyncio.sleep(0.2)

    servers.options, recipe["eval"] = {"fault": die_once}, {"tasks": 0}
    agentrl.train(recipe, engine={"sync": sync, "replicas": replicas}, run={"steps": 5})
    metrics, episodes = read_metrics(recipe["run"]["dir"]), trained_episodes(recipe)
    assert servers[0].starts == 2 and sum(line["engine/restarts"] for line in metrics) == 1
    assert all(line["logprob_gap_max"] < 1e-4 for line in metrics)
    assert Counter(ep.group for ep in episodes if not ep.failed) == dict.fromkeys(range(10), 4)


def test_an_abort_that_is_answered_late_keeps_its_tokens(tiny_model, tmp_path):
    class Late(FakeVllm):
        async def _complete(self, body):
            choice, pauses = await super()._complete(body), self.pauses
            while choice.get("finish_reason") == "abort" and self.pauses < pauses + 2:
                await asyncio.sleep(0.01)
            aborted.extend(choice["token_ids"] if choice.get("finish_reason") == "abort" else ())
            return choice

        def _logprobs(self, ids):
            if len(ids) == len(PROMPT) + 3 and not aborted:
                self.token_seconds = 0.05
                under_way.set()
            return super()._logprobs(ids)

    async def run():
        async with engine_on([server], tmp_path) as (engine, change):
            reply = asyncio.create_task(engine.generate(request(250)))
            await asyncio.to_thread(under_way.wait)
            change()
            await engine.publish(1)
            server.token_seconds = 0
            return await reply

    server, aborted, under_way = Late(tiny_model), [], threading.Event()
    reply = asyncio.run(run())
    assert len(aborted) >= 3 and reply.ids[: len(aborted)] == aborted
    assert reply.versions == [(len(aborted), 0), (250 - len(aborted), 1)]


def test_a_replica_that_comes_up_during_a_sync_is_not_taken_for_synced(tiny_model, tmp_path):
    first, late = FakeVllm(tiny_model), FakeVllm(tiny_model)

    async def run():
        async with engine_on([first, late], tmp_path) as (engine, change):
            loading = []

            async def slow_load(route, body):
                if body and body.get("method") == "agentrl_receive":
                    loading.append(True)
                    await asyncio.sleep(1.5)

            first.fault, late.fault = (
                slow_load,
                lambda *_: None if loading else web.Response(status=503),
            )
            while late.starts == 1:
                await asyncio.sleep(0.05)
            change()
            await engine.publish(1)
            while not late.samples():
                await asyncio.gather(*(engine.generate(request(1)) for _ in range(2)))

    asyncio.run(run())
    assert torch.equal(late.model.model.norm.weight, first.model.model.norm.weight)


def test_a_server_that_keeps_dying_ends_the_run(servers, recipe):
    async def die(route, body):
        if body and "logprobs" in body:
            servers[0].kill()
            await asyncio.sleep(1)

    servers.options = {"fault": die}
    with pytest.raises(RunError, match="lost 4 times"):
        agentrl.train(recipe, eval={"tasks": 0})


def test_asynchronous_training_keeps_its_bound_and_starves_no_slow_task(servers, recipe):
    async def some_are_slow(route, body):
        if body and body.get("seed", 1) % 16 == 0 and "logprobs" in body:
            await asyncio.sleep(0.3)

    servers.options = {"fault": some_are_slow}
    agentrl.train(recipe, rollout={"max_staleness": 2}, run={"steps": 6}, eval={"every": 3})
    episodes = trained_episodes(recipe)
    assert Counter(ep.group for ep in episodes) == dict.fromkeys(range(12), 4)
    assert all(ep.step == 1 + ep.group // 2 for ep in episodes)
    lags = {ep.step - 1 - turn.policy_version for ep in episodes for turn in ep.turns}
    assert {0, 2} <= lags <= {0, 1, 2}
    metrics = read_metrics(recipe["run"]["dir"])
    assert max(line["staleness_max"] for line in metrics) == 2
    assert any(abs(line["engine_weight"] - 1) > 1e-4 for line in metrics)
    for line in metrics:
        assert line["logprob_gap"] < 1e-4
        assert min(line[f"time/{x}"] for x in ("sampling", "waiting", "training", "syncing")) > 0


def test_flags_pass_through_and_ascend_gets_what_it_needs(monkeypatch):
    flags = {"max-num-seqs": 7, "enforce_eager": False, "additional_config": {"a": 1}}
    options = {"tensor_parallel": 4, "expert_parallel": True, "memory_share": 0.4, "flags": flags}
    launch = plan_launch(EngineConfig(**VLLM | options), "m", 99, "npu", bf16=True, colocated=True)
    for part in (
        "--tensor-parallel-size 4",
        "--enable-expert-parallel",
        "--gpu-memory-utilization 0.4",
        "--enable-sleep-mode",
        '--max-num-seqs 7 --no-enforce-eager --additional-config {"a": 1}',
        "--max-model-len 99 --dtype bfloat16",
    ):
        assert part in " ".join(launch.command)
    assert launch.variables["VLLM_ASCEND_ENABLE_NZ"] == "0"
    assert launch.variables["HCCL_NPU_SOCKET_PORT_RANGE"] == "auto"
    for options, said in [
        ({"variables": {"VLLM_ASCEND_ENABLE_NZ": 1}}, "NZ"),
        ({"flags": {"additional_config": {"weight_nz_mode": 1}}}, "NZ"),
        ({"variables": {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}}, "cannot sleep"),
        ({"variables": {"TASK_QUEUE_ENABLE": 2}}, "cannot capture its graphs"),
        ({"flags": {"additional_config": {"multistream_overlap_shared_expert": True}}}, "shared"),
        ({"flags": {"tensor-parallel-size": 2}}, r"engine\.tensor_parallel"),
        ({"flags": {"seed": 2}}, r"engine\.seed_requests"),
    ]:
        with pytest.raises(InputError, match=said):
            plan_launch(EngineConfig(**VLLM | options), "m", 99, "npu", bf16=True, colocated=True)


def test_qwen3_5_gets_its_flags_and_what_vllm_cannot_serve_is_refused():
    def command(kind="qwen3_5", device="npu", bf16=True, **flags):
        config = EngineConfig(**VLLM, flags=flags)
        of_family = family_of(AutoConfig.for_model(kind)).vllm_flags()
        return " ".join(plan_launch(config, "m", 99, device, bf16, False, of_family).command)

    assert "--language-model-only --mamba-cache-mode align" in command()
    assert "--enable-chunked-prefill" in command(device="cpu", bf16=False)
    command(enable_chunked_prefill=False, enable_prefix_caching=False)
    for options, said in [
        ({"kind": "qwen3_5_text"}, "with its vision tower"),
        ({"kind": "qwen3_5_moe_text"}, "with its vision tower"),
        ({"bf16": False}, "no fp32 kernels"),
        ({"enable_chunked_prefill": False}, "to cache this model's prefixes"),
        ({"kind": "mistral", "device": "cpu", "enable_chunked_prefill": True}, "kills vLLM"),
    ]:
        with pytest.raises(InputError, match=said):
            command(**options)


@pytest.mark.parametrize(
    ("overrides", "error", "said"),
    [
        ({"engine": {"kind": "vllm"}}, InputError, "needs python"),
        ({"engine": {"replicas": 2}}, InputError, "replicas needs kind: vllm"),
        ({"engine": VLLM}, InputError, "there is no program fake"),
        ({"engine": VLLM | {"python": "false"}}, RunError, "ended while it was starting"),
        ({"rollout": {"max_staleness": 1}}, InputError, r"needs engine\.kind=vllm"),
        (
            {"engine": {"kind": "vllm", "urls": ["http://127.0.0.1:9"], "start_timeout": 0.3}},
            RunError,
            "did not answer",
        ),
    ],
)
def test_an_engine_that_cannot_be_had(recipe, overrides, error, said):
    with pytest.raises(error, match=said):
        agentrl.train(recipe, **overrides)


def test_a_server_with_other_weights_is_not_scored_as_the_model(recipe, tiny_model, tmp_path):
    server = FakeVllm(tiny_model)
    try:
        recipe["engine"] = {"kind": "vllm", "urls": [server.start()]}
        assert agentrl.evaluate(recipe)["episodes"] == 4
        other = shutil.copytree(tiny_model, tmp_path / "other")
        with pytest.raises(agentrl.InputError, match=f"serves {tiny_model}, served, not {other}"):
            agentrl.evaluate(recipe, model={"path": other})
        agentrl.train(recipe, rollout={"temperature": 0.6, "top_p": 0.9})
        for line in read_metrics(recipe["run"]["dir"]):
            assert line["engine_weight"] == pytest.approx(1, abs=1e-3)
        with pytest.raises(agentrl.InputError, match="Training has replaced the weights"):
            agentrl.evaluate(recipe)
    finally:
        server.stop()


def test_an_interrupt_while_the_engine_falls_asleep_leaves_the_session_usable(servers, recipe):
    async def interrupt(route, body):
        if route == "/sleep" and armed:
            armed.clear()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(0.2)

    armed, servers.options = [], {"fault": interrupt}
    colocated = {"placement": {"trainer,engine": "all"}}
    with agentrl.Session(recipe, cluster=colocated, eval={"tasks": 0}) as session:
        groups = session.rollout()
        armed.append(True)
        with pytest.raises(KeyboardInterrupt):
            session.score(groups)
        session.credit(groups := groups + session.rollout())
        assert session.update(groups)["logprob_gap"] < 1e-4


def test_a_run_keeps_its_loss_on_another_engine(servers, recipe):
    agentrl.train(recipe, engine=None)
    for steps in (3, 4):
        agentrl.train(recipe, run={"steps": steps})
    assert not any(line.get("engine_weight") for line in read_metrics(recipe["run"]["dir"]))
    assert load_recipe(f"{recipe['run']['dir']}/recipe.yaml").loss.engine_correction == "none"
