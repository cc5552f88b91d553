import os
from contextlib import closing
from pathlib import Path

import pytest

from agentrl import InputError
from agentrl.cluster.connection import connected
from agentrl.config.loading import load_recipe
from agentrl.model.devices.ascend_setup import set_variables
from tests.engines.test_ascend_launch import BOTH, TRAINERS, as_c_sees_them


def test_a_rank_takes_its_nodes_value_then_the_users_then_ours(monkeypatch):
    def on_an_npu(member):
        set_variables()
        assert os.environ["HCCL_SOCKET_IFNAME"] == "lo"
        return as_c_sees_them()

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    monkeypatch.setenv("CPU_AFFINITY_CONF", "0")
    with connected(load_recipe({"model": {"path": "none"}})):
        from agentrl.cluster.ranks import RayTrainerGroup
        from agentrl.cluster.reservation import Reservation

        # The node is running, and sees these no more.
        monkeypatch.setenv("CPU_AFFINITY_CONF", "2")
        monkeypatch.setenv("TASK_QUEUE_ENABLE", "1")
        with closing(Reservation("cpu", 1)) as reservation:
            seen = RayTrainerGroup(reservation, [0])._on_all(on_an_npu)
    assert seen == TRAINERS | BOTH | {"CPU_AFFINITY_CONF": "0", "TASK_QUEUE_ENABLE": "1"}


def test_a_broadcast_to_another_host_needs_the_interface_of_its_own_library(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    engine = {"kind": "vllm", "urls": ["http://127.0.0.2:9"], "sync": "broadcast"}
    recipe = load_recipe({"model": {"path": "none"}, "engine": engine})
    with pytest.raises(InputError, match="card in GLOO_SOCKET_IFNAME"), connected(recipe):
        pass
