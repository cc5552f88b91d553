"""What a scorer may ask of a model. It needs no torch."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from agentrl.episode import Turn


@dataclass(frozen=True)
class Probe:
    """A reply to be scored. By default it is the turn's own, in the context that it had."""

    turn: Turn
    _: KW_ONLY
    reply: str | None = None
    """Another reply in its place, with the token that ends it. The agent spells an `Action`."""
    after: str | None = None
    """A user's message that follows the turn's own reply. `reply` is then the answer to that."""
    hint: str | None = None
    """Text to add to the last message before the reply."""


class Scored(NamedTuple):
    """A number for each token of the reply."""

    logprobs: NDArray[np.float64]
    entropy: NDArray[np.float64] | None
    """None from a served model, which does not give its whole distribution."""


class Models(Protocol):
    async def score(self, model: str, probes: Iterable[Probe]) -> list[Scored]:
        """At temperature 1, in one pass in which what the probes share is computed once."""
