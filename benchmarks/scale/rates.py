"""All that the estimates assume: the hardware's rates, and the lengths of episodes."""

import math
import random
from typing import NamedTuple

from agentrl.config.playing import RolloutConfig
from benchmarks.scale.sampling import MEDIAN_REPLY, REPLY_SIGMA

NODE_DEVICES = 16
DEVICE_BYTES = 64 * 2**30
PROMPT, FEEDBACK = 200, 40
"""Tokens."""
STRIDE = 32
"""A reply's tokens are a multiple of this, so that servers can be simulated that many at a time."""


class Rates(NamedTuple):
    """Round figures for a node of Ascend devices. None was measured."""

    matmul: float = 150e12
    memory: float = 1.2e12
    link: float = 100e9
    network: float = 25e9
    pinned: float = 20e9
    pageable: float = 5e9
    disk: float = 2e9
    operator: float = 10e-6
    wait: float = 50e-6
    layer: float = 100e-6

    def among(self, devices: int, stride: int = 1) -> float:
        """Of a collective among every `stride`th of so many devices. Each has a network card."""
        if devices <= NODE_DEVICES:
            return self.link
        return min(self.link, self.network * max(1, NODE_DEVICES // stride))


MEANINGS = {
    "matmul": "operations a second that a device keeps up over a pass",
    "memory": "bytes a second from a device's own memory",
    "link": "bytes a second that a device receives within a node",
    "network": "bytes a second between nodes, for each device",
    "pinned": "bytes a second between a device and pinned memory",
    "pageable": "bytes a second between a device and other host memory",
    "disk": "bytes a second between a node and the shared disk",
    "operator": "seconds in which the host dispatches an operator",
    "wait": "seconds lost in a wait for the device",
    "layer": "seconds of latency in each layer of a decoding pass",
}


def draw_replies(rng: random.Random, limits: RolloutConfig) -> list[int]:
    """The tokens of each of an episode's replies. It takes all its turns."""
    strides = limits.max_turn_tokens / STRIDE
    shares = (
        rng.lognormvariate(math.log(MEDIAN_REPLY), REPLY_SIGMA) for _ in range(limits.max_turns)
    )
    return [STRIDE * max(1, round(min(1, share) * strides)) for share in shares]
