"""Runs on real Ray: a local one that the run starts, and a cluster of two nodes."""

import ipaddress
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support import MOE, PLUGINS, read_metrics, write_model
from watching import VLLM_PYTHON, running

import agentrl
from agentrl.cluster.connection import start_head, start_node
from tests.recipes.test_shipped_recipes import run_one_step


@pytest.fixture(scope="module")
def two_nodes():
    """Each has two CPUs and, in name only, two NPUs."""
    size = {"num-cpus": 2, "resources": '{"NPU": 2}', "object-store-memory": 2**27}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        head, address = start_head(folder, size)
        stack.callback(head.stop)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
            second = start_node(folder, size | {"address": address}, "second", "joining_ray")
        stack.callback(second.stop)
        yield address


def test_the_235b_recipe_shrunk_with_a_server_across_two_nodes(
    two_nodes, recipe, tiny_model, tmp_path
):
    """Each node has a rank and a worker."""
    sizes = MOE | {"head_dim": 64, "moe_intermediate_size": 64, "max_position_embeddings": 4096}
    model = write_model(tmp_path / "m", tiny_model, "qwen3_moe", **sizes)
    placement = {"trainer": "0,2", "engine": "1,3"}
    shrunk = {
        "extends": "math/dapo-qwen3-235b-a22b",
        "model": {"path": str(model)},
        "env": recipe["env"],  # a random model solves no sum
        "tasks": None,
        "rollout": {"tasks_per_step": 2, "group_size": 4, "max_turn_tokens": 8},
        "advantage": {"overlong_buffer": 2},
        # vLLM has no expert parallelism on a CPU. Both nodes are one machine, so `auto` would
        # share memory.
        "engine": {"python": VLLM_PYTHON, "tensor_parallel": 2, "expert_parallel": False}
        | {"memory_share": 0.1, "sync": "broadcast", "bucket_mb": 0.05, "seed_requests": False},
        "trainer": {"precision": "fp32", "lr": 1e-2, "mini_batch_tasks": 1}
        | {"parallel": {"fsdp": 2, "expert": 2}},
        "cluster": {"address": two_nodes, "device": "cpu", "placement": placement},
        "eval": {"tasks": 0},
        "run": {"dir": str(tmp_path / "run"), "steps": 3},
    }
    with running(shrunk) as run:
        run.wait_for_step(1)
        everything = psutil.Process().children(recursive=True)
        ranks = [
            p for p in everything if p.name().startswith("ray::") and p.memory_info().rss > 2**28
        ]
        assert len({rank.parent() for rank in ranks}) == 2
        run.seen |= {p for p in everything if p.name().startswith("VLLM::")}
        assert run.process.wait(600) == 0, run.said
        assert run.seen and run.survivors() == []
    metrics = read_metrics(run.folder)
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert all(line["engine/probe_gap"] < 1e-3 and line["logprob_gap"] < 1e-3 for line in metrics)
    assert all(line["grad_norm"] > 0 for line in metrics)


def test_npus_are_numbered_node_by_node_and_a_servers_nodes_end_together(two_nodes, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\necho "$$ $ASCEND_RT_VISIBLE_DEVICES $*"\n'
        'case "$*" in *--headless*) sleep 1; echo MemoryError;; *) exec sleep 200;; esac'
    )
    python.chmod(0o755)
    code = f"""
import os, pathlib, time, psutil
from agentrl.config.engine import EngineConfig
from agentrl.engines.vllm.launch import plan_launch
from agentrl.cluster.connection import connected
from agentrl.config.loading import load_recipe
with connected(load_recipe({{"model": {{"path": "m"}}, "cluster": {{"address": "{two_nodes}"}}}})):
    from agentrl import InputError
    from agentrl.cluster.reservation import Reservation, cluster_device_kind
    from agentrl.cluster.servers import RayServer
    held = Reservation(cluster_device_kind(), 4)
    actors = [held.actor("a", device) for device in range(4)]
    print([a.call(lambda _: os.environ["ASCEND_RT_VISIBLE_DEVICES"]) for a in actors])
    for refused in (lambda: RayServer(held, None, [0, 1, 2], None), lambda: Reservation("npu", 5)):
        try:
            refused()
        except InputError as error:
            print(error)
    launch = plan_launch(EngineConfig(kind="vllm", python="{python}"), "m", 9, "npu", True, False)
    server = RayServer(held, launch, [0, 1, 2, 3], log := pathlib.Path("{tmp_path}/s.log"))
    server.start()
    while not log.read_text() or psutil.pid_exists(int(log.read_text().split()[0])):
        time.sleep(0.1)
    print(server.death())
    server.stop()
"""
    said = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=150)
    assert "['0', '1', '0', '1']" in said
    assert "equally many on each" in said and "needs 5 NPUs, and Ray has 4" in said
    assert "s-node-1.log.\nMemoryError" in said
    first, second = ((tmp_path / name).read_text() for name in ("s.log", "s-node-1.log"))
    assert " 0,1 " in first and "--node-rank 0" in first and "--node-rank 1" in second
    for flag in ("--seed", "--master-port"):  # with other seeds, they would draw other tokens
        assert first.split(flag)[1].split()[0] == second.split(flag)[1].split()[0]


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("wordle/qwen3-1.7b-context", {"fsdp": 1, "context": 2}),
        ("math/dapo-qwen3-30b-a3b", {"fsdp": 2, "expert": 2}),
    ],
)
def test_shipped_recipes_on_two_ranks(two_nodes, tiny_model, tmp_path, name, parallel):
    overrides = {
        "trainer.parallel": parallel,
        "cluster.address": two_nodes,
        "cluster.device": "cpu",
    }
    run_one_step(name, tiny_model, tmp_path, **overrides)


def test_a_killed_rank_ends_the_run_and_the_same_command_resumes_it(recipe):
    recipe["trainer"]["parallel"] = {"context": 2}
    recipe["env"] |= {"runs_in": "ray", "workers": 2}
    recipe["run"] |= {"steps": 1000, "save_every": 1}
    with running(recipe) as run:
        run.wait_for_step(3)
        for process in [run.process, *run.seen]:
            for socket in process.net_connections():
                address = ipaddress.ip_address(socket.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process
        max(run.named("ray::_Holder"), key=lambda actor: actor.memory_info().rss).kill()
        assert run.process.wait(60) == 1
        assert "Trainer rank" in run.said and "was lost" in run.said and "Traceback" not in run.said
        assert run.survivors() == []

    with running(recipe) as run:
        run.wait_for_step(run.steps + 2)
        run.process.send_signal(signal.SIGTERM)
        assert run.process.wait(60) == 1
        assert "Resuming" in run.said and "Interrupted" in run.said and "Traceback" not in run.said
        assert run.survivors() == []

    # What two ranks saved goes on in one process.
    recipe["env"] = {"id": f"{PLUGINS}:Vowels"}
    last = run.steps + 1
    agentrl.train(recipe, trainer={"parallel": {"context": 1}}, run={"steps": last})
    metrics = read_metrics(run.folder)
    assert [line["step"] for line in metrics] == list(range(1, last + 1))
    assert all(line["logprob_gap_max"] < 1e-4 for line in metrics)


def test_two_runs_start_their_rays_at_once_and_no_ray_outlives_a_stopped_run(recipe, tmp_path):
    recipe["env"] |= {"runs_in": "ray", "workers": 1}
    endless = recipe | {"run": {"dir": str(tmp_path / "endless"), "steps": 1000}}
    with running(recipe) as whole, running(endless) as killed:
        killed.wait_for_step(1)
        assert killed.named("raylet") and killed.named("worker_main")
        killed.process.kill()
        assert killed.survivors() == [] and whole.process.wait(300) == 0
    recipe["run"]["dir"] = str(tmp_path / "stopped")
    for number in (signal.SIGINT, signal.SIGKILL):
        with running(recipe) as run:
            while not run.named("gcs_server"):
                assert run.process.poll() is None, run.said
                time.sleep(0.05)
            run.seen |= set(run.process.children(recursive=True))
            run.process.send_signal(number)
            assert run.process.wait(120) == (1 if number == signal.SIGINT else -9), run.said
            assert "Traceback" not in run.said and run.survivors() == []


def test_a_cluster_that_is_not_there(recipe):
    with pytest.raises(agentrl.RunError, match=r"nothing answers at 127\.0\.0\.1:9"):
        agentrl.train(recipe, cluster={"address": "127.0.0.1:9"})


def test_a_users_loop_and_a_loss_from_a_notebook_train_alike_on_two_ranks(recipe, tmp_path):
    scale = 2.0

    def weighted(tokens):
        return -scale * tokens.ratio * tokens.advantages * tokens.columns["mine"]

    def first_step(**overrides):
        with agentrl.Session(recipe, eval={"tasks": 0}, **overrides) as session:
            groups = [group[1:] for group in session.rollout()]
            session.score(groups)
            session.credit(groups)
            for turn in (turn for group in groups for episode in group for turn in episode.turns):
                turn.columns["mine"] = range(len(turn.sampled_ids))
            return session.update(groups)

    recipe["loss"] = {"policy": weighted, "kl": 0.1, "kl_in": "reward"}
    recipe["advantage"] = {"estimator": "turn_gae"}
    alone = first_step()
    sharded = first_step(trainer={"parallel": {"fsdp": 2}}, run={"dir": tmp_path / "sharded"})
    for name in ("grad_norm", "critic/loss"):
        assert sharded[name] == pytest.approx(alone[name], rel=1e-4) and alone[name] > 0
