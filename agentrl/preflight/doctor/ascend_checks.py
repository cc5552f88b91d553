"""The ways in which an installation for Ascend goes wrong, each with its remedy."""

import re
from collections.abc import Iterator

from packaging.requirements import Requirement

from agentrl.preflight.doctor.installation import Installation

REINSTALL = "`make ascend` installs a set that fits."
_CONTAINER = "Use vLLM-Ascend's container, or build it from source: see docs/ascend.md."
_TRITON = "Uninstall both triton and triton-ascend, and install the latter: `make ascend` does."
_CANN, _NEWEST_TORCH_NPU, _GLIBC = (9, 1), (2, 12), (2, 34)
_CANN_LIBRARY = re.compile(r"lib(hccl|ascend|acl|ge_|graph)\w*\.so")
# By the number that torch_npu gives the chip.
_CHIPS = {"A2": range(220, 226), "A3": range(250, 256)}


def torch_npu_problems(found: Installation) -> Iterator[str]:
    if "torch-npu" not in found.versions:
        return
    if found.cuda:
        yield (
            f"{found.who} has {found.listed('torch')} for CUDA {found.cuda}, and torch-npu needs "
            f"the CPU build. {REINSTALL}"
        )
    if release(found.cann) == _CANN and release(found.versions["torch-npu"]) > _NEWEST_TORCH_NPU:
        yield (
            f"{found.who} has {found.listed('torch-npu')}, and the one for CANN {found.cann} is "
            f"2.12.0. {REINSTALL}"
        )
    if found.cann and (missing := sorted({"decorator", "scipy"} - found.versions.keys())):
        yield f"CANN needs {' and '.join(missing)} in {found.who}. {REINSTALL}"
    if found.cann and release(found.cann) < _CANN:
        yield f"{found.who} finds CANN {found.cann}. Install 9.1.0, and source its set_env.sh."


def vllm_ascend_problems(found: Installation) -> Iterator[str]:
    if "vllm-ascend" not in found.versions:
        is_old = bool(found.glibc) and release(found.glibc) < _GLIBC
        old = f"Its wheel needs glibc 2.34, and here is {found.glibc}. {_CONTAINER}"
        yield f"{found.who} has no vllm-ascend for the NPUs. {old if is_old else REINSTALL}"
        return
    for pin in map(Requirement, found.pins):
        version = found.versions.get(pin.name)
        is_met = version is not None and pin.specifier.contains(version, True)
        if pin.name in ("torch", "torch-npu", "triton-ascend") and not is_met:
            yield (
                f"vllm-ascend needs {pin}, and {found.who} has {version or 'none'}. `make ascend` "
                "takes it from PyTorch's and Huawei's indexes, since PyPI lacks some builds."
            )
    if found.triton_is_overwritten:
        yield f"In {found.who}, stock triton has replaced triton-ascend's files. {_TRITON}"
    for name, chips in _CHIPS.items():
        if found.chip in chips and found.built_for != name:
            yield f"vllm-ascend is built for {found.built_for}, and this is an {name}. {_CONTAINER}"


def remedy_for_loading(found: Installation) -> str:
    if found.loading == "NNAL":
        return "Install NNAL 9.1.0, and source /usr/local/Ascend/nnal/atb/set_env.sh."
    if _CANN_LIBRARY.search(found.error or ""):
        return "Install CANN 9.1.0, and source /usr/local/Ascend/ascend-toolkit/set_env.sh."
    if found.loading == "triton-ascend":
        return f"Stock triton's files may be mixed with its own. {_TRITON}"
    return REINSTALL if "torch-npu" in found.versions else ""


def release(version: str) -> tuple[int, ...]:
    """The first two numbers. CANN's versions, such as 8.3.RC1, are not Python's."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
