"""Recipe keys for where the parts of a run are placed."""

from typing import Literal

from agentrl.config.section import Section, Text

DeviceKind = Literal["cpu", "cuda", "npu"]

VISIBILITY: dict[DeviceKind, str] = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
}
# For the trainer and vLLM alike, where the user has set no other value.
HCCL_DEFAULTS = {
    # HCCL takes fixed ports otherwise, so a second process on an NPU could not start it.
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
    "HCCL_CONNECT_TIMEOUT": "1800",  # one rank may still be loading while the others wait
}


class ClusterConfig(Section):
    device: DeviceKind | None = None
    """By default an NPU if there is one, else a GPU, else the CPU."""
    address: Text | None = None
    """A Ray cluster to join: `host:port`, or `auto`. Without it, Ray is started here if needed."""
    placement: dict[Text, Text | None] | None = None
    """Each part's devices, as in `{"trainer,engine": all}` or `{trainer: "0-3,5", engine: 6-7}`."""
