"""The devices that a run holds on a Ray cluster, numbered node by node."""

from typing import Any, NamedTuple

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from agentrl.cluster.actors import Actor
from agentrl.config.cluster import DeviceKind
from agentrl.errors import InputError

_RESOURCES: dict[DeviceKind, str] = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}
_WAIT_SECONDS = 60
# A rank and a server may share a device, and a restarted actor may overlap its predecessor.
_SHARE = 0.25


class Device(NamedTuple):
    address: str
    node: str
    id: str
    """As its node's visibility variable names it."""
    bundle: int


def cluster_device_kind() -> DeviceKind:
    resources = ray.cluster_resources()
    return next((kind for kind, name in _RESOURCES.items() if resources.get(name)), "cpu")


class Reservation:
    def __init__(self, kind: DeviceKind, count: int) -> None:
        self.kind, resource = kind, _RESOURCES[kind]
        if (total := int(ray.cluster_resources().get(resource, 0))) < count:
            raise InputError(
                f"This recipe needs {count} {resource}s, and Ray has {total}. "
                "Lower trainer.parallel and the engine's devices, or add nodes."
            )
        self._group = placement_group([{resource: 1.0}] * count, strategy="PACK")
        if not self._group.wait(_WAIT_SECONDS):
            self.close()
            raise InputError(
                f"This recipe needs {count} {resource}s, and other jobs hold too many."
            )
        self.own_address: str = ray.util.get_node_ip_address()
        """Of the node that runs the loop."""
        locate: Any = ray.remote(_locate)
        places = [locate.options(**self._placing(i)).remote(resource, i) for i in range(count)]
        self.devices: list[Device] = sorted(
            ray.get(places), key=lambda each: (each.address, each.node, each.id.zfill(8))
        )

    def actor(self, name: str, device: int) -> Actor:
        return Actor(name, **self._placing(self.devices[device].bundle))

    def close(self) -> None:
        """Its actors end with it."""
        remove_placement_group(self._group)

    def _placing(self, bundle: int) -> dict[str, Any]:
        share: dict[str, Any] = {
            "cpu": {"num_cpus": _SHARE},
            "cuda": {"num_gpus": _SHARE},
            "npu": {"resources": {"NPU": _SHARE}},
        }
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        return {"num_cpus": 0, "scheduling_strategy": strategy, **share[self.kind]}


def _locate(resource: str, bundle: int) -> Device:
    context = ray.get_runtime_context()
    ids = context.get_accelerator_ids().get(resource) or [str(bundle)]
    return Device(ray.util.get_node_ip_address(), context.get_node_id(), ids[0], bundle)
