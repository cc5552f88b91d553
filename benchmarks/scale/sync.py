"""Counted: the bytes of a large recipe's weight sync. `python -m benchmarks.scale.sync`

The manifest, the placement and the routes are the real ones, for a model on the meta device.
"""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

import torch

from agentrl.config.loading import load_recipe
from agentrl.config.placement import Placement, place
from agentrl.engines.vllm.standalone.agentrl_routes import Place, plan_route, sender_of
from agentrl.model.building import Build, skeleton
from agentrl.model.families import family_of
from agentrl.trainer.outlet import manifest_of
from benchmarks.model_shapes import config_of

RECIPES = (
    "wordle/qwen3-1.7b",
    "math/dapo-qwen3-8b",
    "math/dapo-qwen3-32b",
    "math/dapo-qwen3-30b-a3b",
    "math/dapo-qwen3-235b-a22b",
)
_NODE_DEVICES = 16


class SyncCounts(NamedTuple):
    """Bytes in one sync. All but `disk` are of the process that has the most."""

    disk: int
    rank_received: int
    """What a rank gathers. Its own shard is counted, so links carry 1/ranks less."""
    rank_sent: int
    """As much again, in a ring of gathers, and what it hands to engines."""
    to_device: int
    """What a rank hands over through its device's memory."""
    to_host: int
    """Through its node's."""
    broadcast: int
    """By broadcast."""
    worker_received: int


def own_nodes(name: str) -> int:
    """A node has 16 devices, or all of a smaller recipe's."""
    return math.ceil(place(load_recipe(name), "npu").devices / _NODE_DEVICES)


def count_sync(name: str, nodes: int) -> dict[str, SyncCounts]:
    """For each value of `engine.sync`. Ranks and servers grow alike, with a multiple of the
    recipe's `own_nodes`."""
    times, rest = divmod(nodes, own_nodes(name))
    if rest or times < 1:
        raise ValueError(f"{name} runs on a multiple of {own_nodes(name)} nodes, not on {nodes}")
    placement, buckets = _placed(name, times), _bucket_bytes(name)

    def places(devices: list[int]) -> list[Place]:
        size = placement.devices // nodes
        return [Place(machine=str(d // size), device=str(d), collectives="") for d in devices]

    ranks, model = places(placement.trainer), sum(buckets)
    gathered = model if len(ranks) > 1 else 0
    counts = {"files": SyncCounts(model, gathered, gathered, 0, 0, 0, model)}
    for sync in ("auto", "shared_memory", "broadcast"):
        to_device, to_host, broadcast = Counter[int](), Counter[int](), Counter[int]()
        for number, devices in enumerate(placement.servers):
            route = plan_route(ranks, places(devices), number, len(placement.servers), sync)
            for feeder, handle in zip(route["feeders"], route["handles"], strict=True):
                if feeder is not None:  # it fills one buffer for all of its workers
                    (to_device if handle else to_host)[feeder] = model
            for bucket, size in enumerate(buckets if route["senders"] else ()):
                broadcast[sender_of(route, bucket)] += size
        ways = (to_device + to_host + broadcast, to_device, to_host, broadcast)
        handed, *each = (max(way.values(), default=0) for way in ways)
        counts[sync] = SyncCounts._make([0, gathered, gathered + handed, *each, model])
    return counts


def _placed(name: str, times: int) -> Placement:
    recipe = load_recipe(name)
    own = place(recipe, "npu")
    ranks, engine = times * len(own.trainer), times * sum(map(len, own.servers))
    first = 0 if own.colocated else ranks
    written = {"trainer": f"0-{ranks - 1}", "engine": f"{first}-{first + engine - 1}"}
    changes = {"trainer.parallel.fsdp": times * recipe.trainer.parallel.fsdp}
    return place(
        load_recipe(name, changes | {"cluster.placement": {"trainer,engine": None} | written}),
        "npu",
    )


@cache
def _bucket_bytes(name: str) -> list[int]:
    recipe = load_recipe(name)
    family = family_of(config_of(recipe.model.path))
    dtype = torch.bfloat16 if recipe.trainer.uses_bf16("npu") else torch.float32
    weights = skeleton(family, Build(2)).to(dtype).named_parameters()
    stored_as = family.weight_names(()).stored_as
    tensors = dict(item for own, weight in weights for item in stored_as(own, weight.detach()))
    manifest = manifest_of(family.config, tensors, int(recipe.engine.bucket_mb * 2**20))
    return [sum(tensors[each].nbytes for each in bucket) for bucket in manifest["buckets"]]


def main() -> None:
    print("GB:", *SyncCounts._fields)
    for name in RECIPES:
        for nodes in (own_nodes(name), 2 * own_nodes(name)):
            for sync, counts in count_sync(name, nodes).items():
                print(f"{name}, {nodes} nodes, {sync}:", *(f"{each / 1e9:.1f}" for each in counts))


if __name__ == "__main__":
    main()
