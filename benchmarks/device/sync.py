"""A weight sync in bf16, from a rank to a second process on its device, checked bit for bit."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import torch

from agentrl.config.engine import EngineConfig
from agentrl.config.loss import LossConfig
from agentrl.config.training import ModelConfig, TrainerConfig
from agentrl.engines.vllm.launch import EXTENSION_FOLDER
from agentrl.engines.vllm.standalone.agentrl_routes import Route, locate, plan_route
from agentrl.trainer.rank import Rank, RankSetup
from benchmarks.device.bench import REPEATS, Bench, Figures
from benchmarks.machine import seconds_of

_BUCKET_BYTES = int(EngineConfig().bucket_mb * 2**20)
_PATIENCE_SECONDS = 30


def measure(bench: Bench) -> Figures:
    model, script = bench.large_model(), Path(__file__).with_name("sync_worker.py")
    path = [str(EXTENSION_FOLDER), os.environ.get("PYTHONPATH")]
    with subprocess.Popen(
        [sys.executable, "-P", script, model, str(bench.device)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:
        config = TrainerConfig(precision="bf16")
        rank = Rank(RankSetup(ModelConfig(path=model), config, LossConfig(), 128, bench.kind))
        pair = _Pair(rank, worker)
        size = sum(
            each.nbytes for each in rank.model.manifest(rank.model.build.compute_dtype).values()
        )
        yield "gb", round(size / 1e9, 4)
        module = torch.get_device_module(bench.kind)
        before = 0 if bench.kind == "cpu" else module.memory_allocated(bench.device)
        transports = {"shared_memory": "shared_memory", "device_handles": "auto"}
        for name, sync in list(transports.items())[: 1 if bench.kind == "cpu" else 2]:
            route = pair.join(sync)
            first, *later = (pair.sync() for _ in range(1 + REPEATS))
            seconds = median(later)
            figures = {"first_seconds": first, "seconds": seconds, "gb_per_s": size / 1e9 / seconds}
            yield name, {key: round(value, 4) for key, value in figures.items()}
            assert route["handles"] == [sync == "auto"], "The handle did not open."
        rank.close()
    if bench.kind != "cpu":
        yield "kept_bytes", (kept := module.memory_allocated(bench.device) - before)
        assert kept < _BUCKET_BYTES / 2, "A buffer was not freed."


class _Pair:
    def __init__(self, rank: Rank, worker: subprocess.Popen[str]) -> None:
        self._rank, self._worker, self._factor = rank, worker, 1
        self._manifest = json.dumps(rank.manifest(_BUCKET_BYTES))

    def join(self, sync: str) -> Route:
        self._ask("agentrl_locate")
        route = plan_route([locate(self._rank.model.device)], [self._result()], 0, 1, sync)
        addresses = [self._rank.outlet.listen(route, "")]
        self._ask("agentrl_join", json.dumps(route), json.dumps(addresses), _PATIENCE_SECONDS)
        self._result()
        self._rank.outlet.admit(0, _PATIENCE_SECONDS)
        return route

    def sync(self) -> float:
        """Its seconds, until the worker has loaded weights that it has not seen before."""
        self._factor *= -2  # which rounds nothing
        for weight in self._rank.model.weights().values():
            weight.detach().mul_(-2)

        def transfer() -> None:
            self._ask("agentrl_receive", self._manifest)
            self._rank.send_weights([0], _BUCKET_BYTES)
            self._result()

        seconds = seconds_of(transfer, self._rank.model.device)
        self._ask("wrong", self._factor)
        wrong = self._answer()
        assert not wrong, f"These arrived with other bits: {wrong}"
        return seconds

    def _ask(self, *call: object) -> None:
        print(json.dumps(call), file=self._worker.stdin, flush=True)

    def _answer(self) -> Any:
        assert self._worker.stdout is not None
        line = self._worker.stdout.readline()
        assert line, "The second process has ended."
        return json.loads(line)

    def _result(self) -> Any:
        receipt = self._answer()
        assert "error" not in receipt, receipt["error"]
        return receipt["result"]
