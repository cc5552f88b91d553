"""A process in a vLLM worker's place: `sync_worker.py MODEL DEVICE`, with a call on each line.

It imports the worker extension as vLLM does, and nothing else of AgentRL.
"""

import importlib
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor


class Runner:
    def __init__(self, folder: Path, device: torch.device) -> None:
        files = (load_file(path) for path in folder.glob("*.safetensors"))
        self._stored = {name: each.to(device) for file in files for name, each in file.items()}
        self._weights = {name: torch.zeros_like(each) for name, each in self._stored.items()}

    def reload_weights(self, weights_iterator: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights_iterator:
            self._weights[name].copy_(tensor)

    def wrong(self, factor: float) -> list[str]:
        """The weights whose bits are not those of the files' times `factor`."""
        return [
            name
            for name, each in self._stored.items()
            if not self._weights[name].view(torch.uint8).equal((factor * each).view(torch.uint8))
        ]


def main(folder: str, device: str) -> None:
    if device.startswith("npu"):
        importlib.import_module("torch_npu")
    worker: Any = importlib.import_module("agentrl_sync").WeightSync()
    worker.rank, worker.device = 0, torch.device(device)
    worker.model_runner = Runner(Path(folder), worker.device)
    worker.wrong = worker.model_runner.wrong
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
