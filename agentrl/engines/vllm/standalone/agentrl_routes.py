"""Where a process is, and by which way each of a server's workers gets its weights."""

import os
import uuid
from pathlib import Path
from typing import Any, TypedDict

import torch

# Broadcasts to one server at a time. Each costs its workers a communicator and a bucket of memory.
_MOST_LANES = 4


class Place(TypedDict):
    machine: str
    """The same for processes that can share memory."""
    device: str
    """The same for processes on one accelerator. A CPU's is empty."""
    collectives: str
    """The same for processes whose devices can broadcast to each other."""


class Route(TypedDict):
    """To one server."""

    server: int
    secret: str
    feeders: list[int | None]
    """For each worker, the rank that shares memory with it. The others get broadcasts."""
    handles: list[bool]
    """For each worker, whether that memory is its device's."""
    senders: list[int]
    """The ranks that broadcast, all at once. They take the buckets in turn."""
    through_host: bool
    """Whether they do so over gloo."""


class Address(TypedDict):
    """Where the workers of a route meet one rank."""

    pipe: str
    host: str
    port: int


def locate(device: torch.device) -> Place:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # A container with a network of its own cannot reach our sockets.
        machine = f"{boot} {Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:  # not Linux
        boot = machine = uuid.uuid4().hex
    if device.type == "cuda":
        cuda: Any = torch.cuda
        name, version = cuda.get_device_properties(device).uuid, cuda.nccl.version()
        return Place(machine=machine, device=str(name), collectives=f"NCCL {version}")
    if device.type == "npu":
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        number = int(visible.split(",")[device.index]) if visible else device.index
        return Place(machine=machine, device=f"{boot} {number}", collectives="HCCL")
    return Place(machine=machine, device="", collectives="gloo")


def plan_route(
    ranks: list[Place], workers: list[Place], server: int, servers: int, sync: str
) -> Route:
    """`sync` is `engine.sync`."""
    on_machine = {place["machine"]: n for n, place in reversed(list(enumerate(ranks)))}
    on_device = {(p["machine"], p["device"]): n for n, p in enumerate(ranks) if p["device"]}
    feeders, handles = [], []
    for worker in workers:
        # Neither NCCL nor HCCL broadcasts within a device, so `broadcast` takes a handle too.
        beside = on_device.get((worker["machine"], worker["device"]))
        handles.append(beside is not None and sync != "shared_memory")
        near = None if sync == "broadcast" else on_machine.get(worker["machine"])
        feeders.append(beside if handles[-1] else near)
    far = [worker for worker, feeder in zip(workers, feeders, strict=True) if feeder is None]
    # Each server has senders of its own while there are enough, spread over the nodes.
    lanes = min(_MOST_LANES, max(1, len(ranks) // servers)) if far else 0
    senders = [(server * lanes + lane) * len(ranks) // (servers * lanes) for lane in range(lanes)]
    taken = {ranks[sender]["device"] for sender in senders} - {""}
    through_host = any(
        worker["collectives"] != ranks[0]["collectives"] or worker["device"] in taken
        for worker in far
    )
    return Route(
        server=server,
        secret=uuid.uuid4().hex,
        feeders=feeders,
        handles=handles,
        senders=senders,
        through_host=through_host,
    )


def sender_of(route: Route, bucket: int) -> int:
    return route["senders"][bucket % len(route["senders"])]
