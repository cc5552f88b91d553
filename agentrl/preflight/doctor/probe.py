"""What a Python has installed, and whether it loads. It runs in vLLM's too, without AgentRL.

Each fact is printed as it is found, since the next step may abort the process.
"""

import csv
import importlib
import json
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

MARK = "agentrl-fact "


def tell(**facts: object) -> None:
    print(f"\n{MARK}{json.dumps(facts)}", flush=True)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    tell(loading=name)
    try:
        yield
    except Exception as error:
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        tell(error=f"{type(error).__name__}: {error}")
        sys.exit()


def _is_overwritten(package: metadata.Distribution) -> bool:
    return any(
        not (file := Path(str(package.locate_file(name)))).exists()
        or file.stat().st_size != int(size)
        for name, _, size in csv.reader((package.read_text("RECORD") or "").splitlines())
        if name in ("triton/__init__.py", "triton/_C/libtriton.so")
    )


def _main() -> None:
    packages = {
        each.name.lower().replace("_", "-"): each
        for each in reversed(list(metadata.distributions()))  # the first on the path counts
        if each.name  # an interrupted pip leaves folders without one
    }
    tell(versions={name: each.version for name, each in packages.items()})
    tell(python=platform.python_version(), glibc=platform.libc_ver()[1])
    if "triton-ascend" in packages:
        tell(triton_is_overwritten=_is_overwritten(packages["triton-ascend"]))
    if "vllm-ascend" in packages:
        tell(pins=packages["vllm-ascend"].requires or [])
    if "torch" not in packages:
        return
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # so that torch's faults are told apart
    with _loading("torch"):
        torch = importlib.import_module("torch")
    tell(cuda=torch.version.cuda)
    if "torch-npu" not in packages:
        return
    with _loading("torch-npu"):
        npu = importlib.import_module("torch_npu").npu
        tell(cann=npu.utils.get_cann_version(), npus=npu.device_count())
    if "vllm-ascend" not in packages:
        return
    # The rest is what vLLM-Ascend's worker does as it starts.
    if "triton-ascend" in packages:
        with _loading("triton-ascend"):
            importlib.import_module("triton")
    with _loading("NNAL"):
        importlib.import_module("torch_npu.op_plugin.atb._atb_ops")._register_atb_extensions()
    if npu.device_count():
        with _loading("vllm-ascend"):
            tell(built_for=importlib.import_module("vllm_ascend._build_info").__device_type__)
            tell(chip=npu.get_soc_version())


if __name__ == "__main__":
    _main()
