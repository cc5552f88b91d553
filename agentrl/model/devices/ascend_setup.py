"""What a process needs before it trains on an NPU."""

import os
from importlib import metadata

from agentrl.config.cluster import HCCL_DEFAULTS, DeviceKind
from agentrl.errors import AbsentError

# From Ascend's RL recipes. vLLM cannot sleep with the first, or capture graphs with the second.
_DEFAULTS = {
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    "TASK_QUEUE_ENABLE": "2",
    "CPU_AFFINITY_CONF": "1",
    **HCCL_DEFAULTS,
}
# torch-npu 2.13 takes this for PYTORCH_NPU_ALLOC_CONF, and refuses to have both.
_ANY_ALLOCATOR = "PYTORCH_ALLOC_CONF"


def users_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in (*_DEFAULTS, _ANY_ALLOCATOR) if name in os.environ}


def set_variables() -> None:
    """torch_npu reads them once, when it first uses a device, and not as it is imported."""
    taken = set(users_variables())
    if _ANY_ALLOCATOR in taken:
        taken.add("PYTORCH_NPU_ALLOC_CONF")
    for name in _DEFAULTS.keys() - taken:
        # Only for this process's C code. vLLM and Ray are started with os.environ, which thus
        # holds the user's values and none of these.
        os.putenv(name, _DEFAULTS[name])


def require_compiler(kind: DeviceKind, compiles: bool) -> None:
    uses_triton = os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default") == "default"
    if kind == "npu" and compiles and uses_triton:
        try:
            metadata.version("triton-ascend")
        except metadata.PackageNotFoundError:
            raise AbsentError(
                "trainer.compile needs triton-ascend on an NPU, and this Python has none. "
                "Set trainer.compile=false, or install it as docs/ascend.md says."
            ) from None
