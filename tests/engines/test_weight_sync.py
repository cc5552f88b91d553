"""The ways that weights take. tests/cluster has them with several ranks and the real vLLM."""

import asyncio
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_vllm import FakeVllm

from agentrl import RunError
from agentrl.config.engine import EngineConfig
from agentrl.engines.vllm.standalone import agentrl_channel, agentrl_pipe, agentrl_sync
from agentrl.engines.vllm.standalone.agentrl_routes import Place, plan_route
from agentrl.processes import Guarded
from agentrl.trainer import group_weights
from benchmarks.scale.sync import RECIPES, count_sync, own_nodes
from tests.engines.test_vllm_faults import engine_on, on_loopback, request  # noqa: F401


def places(*devices, collectives="NCCL 1"):
    """Each as `a0`: a machine and a device."""
    return [Place(machine=each[0], device=each, collectives=collectives) for each in devices]


def has_the_weights(server, engine):
    sent = engine.sync._weights.trainers.rank.model.whole_tensors(torch.float32)
    return all(torch.equal(server.model.get_parameter(name), each) for name, each in sent)


@pytest.mark.parametrize(
    ("sync", "feeders", "handles"),
    [
        ("auto", [3, 2, None], [True, False, False]),
        ("shared_memory", [2, 2, None], [False, False, False]),
        ("broadcast", [3, None, None], [True, False, False]),
    ],
)
def test_each_worker_takes_the_shortest_way_that_is_allowed(sync, feeders, handles):
    route = plan_route(places("a0", "a1", "b0", "b1"), places("b1", "b2", "c0"), 1, 2, sync)
    assert (route["feeders"], route["handles"]) == (feeders, handles)
    assert route["senders"] == [2, 3] and not route["through_host"]


def test_devices_that_cannot_broadcast_to_each_other_use_the_host():
    ranks, in_a_container = places("a0"), Place(machine="b", device="a0", collectives="NCCL 1")
    for workers in (places("b0", collectives="NCCL 2"), [in_a_container]):
        assert plan_route(ranks, workers, 0, 1, "auto")["through_host"]


@pytest.mark.parametrize(
    ("options", "by_files"),
    [
        ({"urls": ["http://localhost:1"]}, False),
        ({"urls": ["http://other.invalid:1"]}, True),
        ({"urls": ["http://other.invalid:1"], "sync": "broadcast"}, False),
        ({"python": "p", "sync_dir": "d"}, True),
    ],
)
def test_settings_that_imply_files(options, by_files):
    assert EngineConfig(kind="vllm", **options).syncs_by_files == by_files


@pytest.mark.parametrize("name", RECIPES[2:])
def test_no_byte_goes_to_a_disk_and_twice_the_nodes_raise_no_ranks_bytes(name):
    few, many = (count_sync(name, times * own_nodes(name)) for times in (1, 2))
    for sync in ("auto", "shared_memory", "broadcast"):
        assert few[sync].disk == 0 and 0 < many[sync].rank_sent <= few[sync].rank_sent
        assert many[sync].rank_received <= few[sync].rank_received == few["files"].disk
    assert (few["auto"].to_device > 0) == name.endswith("32b")


def test_by_default_a_sync_makes_no_file_and_still_notices_a_deaf_engine(tiny_model, tmp_path):
    servers = [FakeVllm(tiny_model), FakeVllm(tiny_model)]

    async def run():
        async with engine_on(servers, tmp_path, bucket_mb=0.001) as (engine, change):
            change()
            await engine.publish(1)
            assert all(has_the_weights(server, engine) for server in servers)
            mapped = Path("/proc/self/maps").read_text()
            assert "/memfd:agentrl-weights (deleted)" in mapped and not list(tmp_path.iterdir())
            servers[1].reload_weights = lambda weights_iterator: list(weights_iterator)
            change()
            with pytest.raises(RunError, match="log-probs are unchanged"):
                await engine.publish(2)

    asyncio.run(run())


@pytest.mark.parametrize("sync", ["auto", "broadcast"])
def test_a_server_that_dies_halfway_holds_up_no_other(tiny_model, tmp_path, sync):
    dying, other = FakeVllm(tiny_model), FakeVllm(tiny_model)

    def die(weights_iterator):
        next(weights_iterator)
        del dying.reload_weights
        dying.kill()
        dying.is_gone.wait()

    async def run():
        options = {"sync": sync, "bucket_mb": 0.001}
        async with engine_on([dying, other], tmp_path, **options) as (engine, change):
            dying.reload_weights = die
            change()
            await engine.publish(1)
            assert has_the_weights(other, engine)
            while not dying.samples():
                await asyncio.gather(*(engine.generate(request(1)) for _ in range(2)))
            assert dying.starts == 2 and has_the_weights(dying, engine)

    asyncio.run(run())


@pytest.mark.parametrize("opens", [True, False])
def test_a_handle_or_else_the_hosts_memory(tiny_model, tmp_path, monkeypatch, caplog, opens):
    """A number stands for the handle. `benchmarks.device` passes real ones."""
    shared = []

    def handle_of(tensor):
        shared.append(tensor)
        return [bytes([len(shared) - 1])]

    def open_handle(fields, device):
        if not opens:
            raise RuntimeError("a handle from a future version")
        return shared[fields[0][0]].flatten()

    monkeypatch.setattr(agentrl_pipe, "handle_of", handle_of)
    monkeypatch.setattr(agentrl_pipe, "open_handle", open_handle)
    for module in (agentrl_sync, group_weights):
        monkeypatch.setattr(module, "locate", lambda device: places("a0")[0])

    async def run():
        async with engine_on([server], tmp_path, bucket_mb=0.001) as (engine, change):
            change()
            await engine.publish(1)
            assert has_the_weights(server, engine)

    server = FakeVllm(tiny_model)
    asyncio.run(run())
    assert len(shared) == (2 if opens else 1)
    assert caplog.text.count("a handle from a future version") == (0 if opens else 1)


def test_a_first_broadcast_that_blocks_is_given_up(monkeypatch):
    """As NCCL's does, when a member dies before they have connected."""
    over = threading.Event()
    group = SimpleNamespace(broadcast=lambda _: over.wait(), abort=over.set)
    monkeypatch.setattr(agentrl_channel, "_group", lambda *_: group)
    with pytest.raises(RuntimeError, match="did not connect within"):
        agentrl_channel.Channel(torch.distributed.HashStore(), "a", 0, 2, torch.device("cpu"), 0.1)
    assert over.is_set()


def test_only_a_worker_that_knows_the_secret_is_admitted():
    listener = agentrl_pipe.Listener()
    wrong, right = (agentrl_pipe.connect(listener.address, s, 3, 5) for s in ("guess", "secret"))
    ((worker, pipe),) = listener.close_and_admit("secret", 5)
    with wrong, right, pipe:
        pipe.send(b"weights")
        assert (worker, right.recv(9), wrong.recv(9)) == (3, b"weights", b"")


def test_a_killed_rank_leaves_no_counter_of_a_handle(tmp_path):
    (counter := tmp_path / "counter").touch()
    code = "import os, sys, agentrl_pipe as p; p.remove_when_we_end(sys.argv[1])\n"
    code += "os.kill(os.getpid(), 9)"
    folder = Path(agentrl_pipe.__file__).parent
    assert subprocess.run([sys.executable, "-c", code, counter], cwd=folder).returncode == -9
    deadline = time.monotonic() + 60
    while counter.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_server_that_has_to_be_killed_leaves_no_shared_memory(tmp_path):
    """vLLM's processes talk through such segments."""
    code = "import signal, time; from multiprocessing.shared_memory import SharedMemory\n"
    code += "signal.signal(15, signal.SIG_IGN); print(SharedMemory(None, True, 9).name)\n"
    server = Guarded([sys.executable, "-u", "-c", code + "time.sleep(99)"], {}, tmp_path / "log")
    while not (said := server.output()):
        time.sleep(0.01)
    assert (segment := Path("/dev/shm", said[0])).exists()
    server.stop()
    assert not segment.exists()
