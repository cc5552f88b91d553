"""What a scorer may ask of a model. It needs no torch."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from agentrl.episode import Turn


@dataclass(frozen=True)
class Probe:
    """A reply to be scored. By default it is the turn's own reply, in its original context."""

    turn: Turn
    """The turn that supplies the context."""
    _: KW_ONLY
    reply: str | None = None
    """Another reply to score, with its stop token. An `Action` is written in the agent's format."""
    after: str | None = None
    """A user message to add after the turn's own reply. `reply` then answers that message."""
    hint: str | None = None
    """Text to add to the last message before the reply."""


class Scored(NamedTuple):
    """The result of a probe. Each array has a number for each token of the reply."""

    logprobs: NDArray[np.float64]
    """The log-probability of each token."""
    entropy: NDArray[np.float64] | None
    """The entropy at each token. It is None for a served model, which does not report it."""


class Models(Protocol):
    """The run's models. A scorer receives them as its second argument."""

    async def score(self, model: str, probes: Iterable[Probe]) -> list[Scored]:
        """Score each probe at temperature 1. Prefixes that the probes share are computed once.

        `model` is `policy`, `reference`, `teacher` or a name in `scorer.models`.
        """
