"""Which versions are installed, here and in the engine's Python, and where they conflict."""

from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from agentrl.preflight.doctor import ascend_checks
from agentrl.preflight.doctor.ascend_checks import REINSTALL, release
from agentrl.preflight.doctor.child_checks import CheckResult
from agentrl.preflight.doctor.installation import Installation

_OURS = ("agentrl", "torch", "torch-npu", "torchtitan", "transformers", "ray")
_ENGINES = ("vllm", "vllm-ascend", "torch", "torch-npu", "triton-ascend", "transformers")
_TESTED_VLLM = (0, 23)


def check_trainer(found: Installation, needs_npus: bool) -> CheckResult:
    """`needs_npus` is false where torch-npu may be installed on a machine without any."""
    problems = []
    for need in map(Requirement, metadata.requires("agentrl") or ()):
        version = found.versions.get(need.name)
        if need.marker is None and not (version and need.specifier.contains(version, True)):
            problems.append(f"AgentRL needs {need}, and this Python has {version or 'none'}.")
    if needs_npus and found.npus == 0:
        problems.append(
            "torch-npu finds no NPU. See that `npu-smi info` lists them, that this user or "
            "container may open /dev/davinci*, and that ASCEND_RT_VISIBLE_DEVICES hides none."
        )
    return _result(found, _OURS, problems)


def check_engine(found: Installation, on_ascend: bool) -> CheckResult:
    problems = []
    on_ascend = on_ascend or "vllm-ascend" in found.versions
    if release(found.versions.get("vllm", "")) != _TESTED_VLLM:
        how = " `make ascend` builds it, with VLLM_VERSION_OVERRIDE=0.23.0." if on_ascend else ""
        problems.append(f"engine.python needs vLLM 0.23: other releases have other routes.{how}")
    problems += _same_release(found, "vllm", "vllm-ascend")
    if on_ascend:
        problems += ascend_checks.vllm_ascend_problems(found)
    return _result(found, _ENGINES, problems)


def _result(found: Installation, shown: tuple[str, ...], problems: list[str]) -> CheckResult:
    if found.python is None:
        return CheckResult(
            False, f"{found.who} does not run. {found.error or 'It gave no answer.'}"
        )
    problems = [
        *problems,
        *_same_release(found, "torch", "torch-npu"),
        *ascend_checks.torch_npu_problems(found),
    ]
    if found.error is not None:
        remedy = ascend_checks.remedy_for_loading(found)
        what = f"{found.who} cannot load {found.loading or 'its packages'}."
        problems.append(" ".join(filter(None, [what, remedy])) + f"\n      {found.error}")
    listed = [f"Python {found.python}", found.listed(*shown), found.cann and f"CANN {found.cann}"]
    summary = f"{found.who}: {', '.join(filter(None, listed))}"
    return CheckResult(not problems, "\n    - ".join([summary, *problems]))


def _same_release(found: Installation, host: str, plugin: str) -> Iterator[str]:
    versions = found.versions
    if {host, plugin} <= versions.keys() and release(versions[host]) != release(versions[plugin]):
        both = found.listed(host, plugin)
        yield f"{found.who} has {both}. Both must be of one release. {REINSTALL}"
