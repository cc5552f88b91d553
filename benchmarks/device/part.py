"""One part, in its own process: `part NAME SIZE SCRATCH`. Each figure is saved as it comes."""

import faulthandler
import json
import sys
from importlib import import_module
from pathlib import Path

from agentrl.model.devices.backend import claim_device, find_device
from benchmarks.device.bench import FULL, SMALL, Bench
from benchmarks.machine import describe_machine


def main(name: str, size: str, scratch: str) -> None:
    faulthandler.enable()
    kind = find_device(None)
    size, device = size or ("small" if kind == "cpu" else "full"), claim_device(kind)
    bench = Bench(kind, device, FULL if size == "full" else SMALL, Path(scratch))
    figures, file = {"machine": describe_machine(device), "size": size}, Path(scratch, name)

    def save() -> None:
        file.write_text(json.dumps(figures))
        file.replace(file.with_suffix(".json"))

    save()
    for key, value in import_module(f"benchmarks.device.{name}").measure(bench):
        figures[key] = value
        save()


if __name__ == "__main__":
    main(*sys.argv[1:])
