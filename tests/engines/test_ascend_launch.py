"""What the trainer's and vLLM's processes are given on an NPU."""

import ctypes
import json
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import agentrl
from agentrl import InputError
from agentrl.config.engine import EngineConfig
from agentrl.engines.vllm.launch import plan_launch
from agentrl.engines.vllm.server import LocalServer
from agentrl.model.devices import backend
from agentrl.preflight.dry_run import dry_run
from agentrl.processes import LOOPBACK_INTERFACE
from agentrl.run import launcher

TRAINERS = {
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    "TASK_QUEUE_ENABLE": "2",
    "CPU_AFFINITY_CONF": "1",
}
BOTH = {
    "HCCL_CONNECT_TIMEOUT": "1800",
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
}


def as_c_sees_them():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return {name: value.decode() for name in TRAINERS | BOTH if (value := getenv(name.encode()))}


@pytest.fixture
def claim(monkeypatch):
    """Claims an NPU that is not there, and returns the variables at that moment."""
    seen = []

    def claim():
        with monkeypatch.context() as patch:
            npu = SimpleNamespace(set_device=lambda _: seen.append(as_c_sees_them()))
            patch.setattr(backend, "device_count", lambda kind: 1)
            patch.setattr(torch, "get_device_module", lambda kind: npu)
            patch.setattr(torch, "device", lambda *_: None)
            backend.claim_device("npu")
        return seen[-1]

    for name in TRAINERS | BOTH:
        monkeypatch.delenv(name, raising=False)
    yield claim
    for name in TRAINERS | BOTH:
        os.unsetenv(name)


@pytest.fixture
def plan(tmp_path):
    """For a program that prints its arguments and variables, in vLLM's place."""
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\nimport json, os, sys; print(json.dumps([sys.argv, dict(os.environ)]))"
    )
    python.chmod(0o755)

    def plan(device="npu", **options):
        config = EngineConfig(kind="vllm", python=str(python), **options)
        return plan_launch(config, "model", 99, device, bf16=True, colocated=True)

    return plan


def started(server, log):
    server.start()
    while server.death() is None:
        time.sleep(0.02)
    server.stop()
    return json.loads(log.read_text().splitlines()[-1])


def test_the_trainers_defaults_are_set_in_time_and_do_not_reach_vllm(claim, plan, tmp_path):
    assert claim() == TRAINERS | BOTH
    _, variables = started(LocalServer(plan(), ["0"], tmp_path / "log"), tmp_path / "log")
    assert variables.keys().isdisjoint(TRAINERS) and BOTH.items() <= variables.items()


def test_a_servers_collectives_stay_on_loopback_unless_it_is_on_a_cluster(plan, tmp_path):
    log, names = tmp_path / "log", [f"{each}_SOCKET_IFNAME" for each in ("GLOO", "NCCL", "HCCL")]
    _, alone = started(LocalServer(plan(), ["0"], log), log)
    assert [alone[name] for name in names] == [LOOPBACK_INTERFACE] * 3
    _, on_a_node = started(LocalServer(plan(), ["0"], log, host="127.0.0.2"), log)
    assert [on_a_node.get(name) for name in names] == [os.environ.get(name) for name in names]


def test_a_trainer_in_this_process_stays_on_loopback_while_it_runs(recipe, monkeypatch):
    monkeypatch.delenv("HCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "mine")
    with agentrl.Session(recipe):
        assert os.environ["HCCL_SOCKET_IFNAME"] == LOOPBACK_INTERFACE
        assert os.environ["NCCL_SOCKET_IFNAME"] == "mine"
    assert "HCCL_SOCKET_IFNAME" not in os.environ


def test_a_users_values_win(claim, plan, tmp_path, monkeypatch):
    own = {"TASK_QUEUE_ENABLE": "0", "HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050"}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    assert claim() == TRAINERS | BOTH | own
    launch = plan(variables={"HCCL_CONNECT_TIMEOUT": 300})
    on_its_node = {"HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050", "HCCL_CONNECT_TIMEOUT": "200"}
    for name, value in on_its_node.items():
        monkeypatch.setenv(name, value)
    _, variables = started(LocalServer(launch, ["0"], tmp_path / "log"), tmp_path / "log")
    assert (own | on_its_node | {"HCCL_CONNECT_TIMEOUT": "300"}).items() <= variables.items()


def test_the_allocator_is_not_set_under_both_its_names(claim, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:512")
    assert "PYTORCH_NPU_ALLOC_CONF" not in claim()


def test_the_users_task_queue_is_refused_only_where_vllm_would_fail(plan, monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(InputError, match=r"engine\.variables\.TASK_QUEUE_ENABLE=1"):
        plan()
    plan(variables={"TASK_QUEUE_ENABLE": 1})
    plan(flags={"enforce_eager": True})


def test_without_seeds_on_requests_each_start_of_each_server_has_its_own(plan, tmp_path):
    log = tmp_path / "log"
    first, second = (LocalServer(plan(), [device], log) for device in "01")
    commands = [started(server, log)[0] for server in (first, second, first)]
    assert len({command[command.index("--seed") + 1] for command in commands}) == 3
    assert "--seed" not in started(LocalServer(plan(seed_requests=True), ["0"], log), log)[0]


def test_requests_have_seeds_but_for_our_own_servers_on_npus():
    ours = EngineConfig(kind="vllm", python="python")
    assert [ours.seeds_requests(kind) for kind in ("cpu", "cuda", "npu")] == [True, True, False]
    assert EngineConfig(kind="vllm", urls=["http://127.0.0.1:9"]).seeds_requests("npu")


def test_compiling_without_triton_ascend_is_refused_before_vllm_starts(recipe, monkeypatch, capsys):
    recipe["trainer"]["compile"], recipe["cluster"] = True, {"device": "npu"}
    recipe["engine"] = {"kind": "vllm", "python": "absent"}
    dry_run(recipe, {})
    assert "trainer.compile needs triton-ascend" in capsys.readouterr().out
    monkeypatch.setattr(launcher, "device_count", lambda kind: 8)
    monkeypatch.setattr(launcher, "find_device", lambda kind: kind)
    with pytest.raises(InputError, match=r"trainer\.compile needs triton-ascend"):
        agentrl.train(recipe)
