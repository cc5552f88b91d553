"""Which devices the trainer's ranks and the engine's servers get, numbered across the nodes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from agentrl.config.cluster import DeviceKind
from agentrl.config.schema import Recipe
from agentrl.errors import InputError, suggest

_PARTS = ("trainer", "engine")
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


@dataclass(frozen=True)
class Placement:
    trainer: list[int]
    """A device for each rank."""
    servers: list[list[int]]
    """The devices of each server that AgentRL starts."""

    @property
    def colocated(self) -> bool:
        return any(device in self.trainer for server in self.servers for device in server)

    @property
    def devices(self) -> int:
        return 1 + max(self.trainer + [d for server in self.servers for d in server], default=-1)


def needs_ray(recipe: Recipe, trains: bool) -> bool:
    """For the model, that is. Environment workers ask for it themselves."""
    return recipe.cluster.address is not None or (trains and recipe.trainer.parallel.ranks > 1)


def place(recipe: Recipe, device: DeviceKind, trains: bool = True) -> Placement:
    engine, ranks = recipe.engine, recipe.trainer.parallel.ranks
    starts_servers = engine.kind == "vllm" and not engine.urls
    least = (engine.replicas or 1) * engine.tensor_parallel if starts_servers else 0
    written = _written(recipe.cluster.placement or {}, max(ranks, least))
    trainer = written.get("trainer", list(range(ranks)))
    if len(trainer) != ranks:
        raise InputError(
            f"cluster.placement gives the trainer {len(trainer)} devices, but trainer.parallel "
            f"has {ranks} ranks (replicas x fsdp x context x tensor). Make them agree."
        )
    if not starts_servers:
        if written.get("engine", trainer) != trainer:
            raise InputError("cluster.placement: only servers that AgentRL starts can be placed.")
        return Placement(trainer if trains else [], [])

    size, devices = engine.tensor_parallel, written.get("engine")
    if devices is None:
        if (not recipe.rollout.max_staleness and device != "cpu") or not trains:
            count = (
                least if engine.replicas or device == "cpu" else max(least, ranks // size * size)
            )
            devices = list(range(min(trainer), min(trainer) + count))
        else:
            devices = list(range(max(trainer) + 1, max(trainer) + 1 + least))
    if len(devices) % size or (engine.replicas and len(devices) != least):
        raise InputError(
            f"cluster.placement gives the engine {len(devices)} devices, which does not fit "
            f"{engine.replicas or 'whole'} replicas of engine.tensor_parallel ({size})."
        )
    servers = [devices[start : start + size] for start in range(0, len(devices), size)]
    placement = Placement(trainer if trains else [], servers)
    if placement.colocated and recipe.rollout.max_staleness:
        raise InputError(
            "rollout.max_staleness needs the engine on devices of its own, in cluster.placement."
        )
    return placement


def _written(placement: Mapping[str, str | None], needed: int) -> dict[str, list[int]]:
    texts = {}
    for key, text in placement.items():
        if text is None:  # it clears what an extended recipe set
            continue
        for part in map(str.strip, key.split(",")):
            if part not in _PARTS:
                raise InputError(f"cluster.placement: '{part}' is no part. {suggest(part, _PARTS)}")
            if part in texts:
                raise InputError(f"cluster.placement: {part} is placed twice.")
            texts[part] = text.strip()
    listed = {part: _devices(text) for part, text in texts.items() if text != "all"}
    count = max([needed, *(max(devices) + 1 for devices in listed.values())])
    return {part: listed.get(part, list(range(count))) for part in texts}


def _devices(text: str) -> list[int]:
    devices: set[int] = set()
    for item in text.split(","):
        match = _RANGE.fullmatch(item.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or not devices.isdisjoint(span):
            raise InputError(
                f"cluster.placement: cannot read '{text[:80]}'. "
                "Write `all`, or each device once, as in 0-3,5."
            )
        devices.update(span)
    return sorted(devices)
