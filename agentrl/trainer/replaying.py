"""Routing replay: each token goes through the experts that the engine chose for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from agentrl.episode import Turn
from agentrl.model.decoder import Decoder
from agentrl.trainer.packing import MicroBatch
from agentrl.trainer.rows import Row

_UNKNOWN = -1


class RoutingReplay:
    """A token that several rows share follows the first of them."""

    def __init__(self, model: Decoder, is_wanted: bool) -> None:
        self._model, self._is_on = model, is_wanted and model.routers.count > 0
        self._choices = 0.0
        self._compared: list[torch.Tensor] = []

    @contextmanager
    def of(self, batch: MicroBatch[Row]) -> Iterator[None]:
        """Around the batch's forward and backward pass."""
        if not (self._is_on and batch.rows):
            yield
            return
        model, tokens = self._model, len(batch.tokens)
        own = model.own_tokens(tokens)
        given = np.full((max(tokens, own.stop), *model.routers.shape), _UNKNOWN, np.int16)
        for row, first, part in _own_inputs(batch, given):
            _fill(part, first, row.last_turn)
        # Only then are the weights the step's first, which a fresh episode was sampled with.
        is_first_pass = batch.rows[0].old_logprobs is None
        given_TLK = torch.as_tensor(given[own.start : own.stop], device=model.device)
        with model.routers.watched(given_TLK) as routing:
            yield
        if is_first_pass:
            degrees = model.mesh.degrees
            self._choices += tokens * model.routers.count / (degrees.context * degrees.tensor)
            if (compared := routing.compared()) is not None:
                self._compared.append(compared)

    def take_shares(self) -> dict[str, float]:
        """Of the choices since the last call. Every rank must ask."""
        if not self._is_on:
            return {}
        counts = torch.stack(self._compared).sum(0).tolist() if self._compared else [0, 0]
        choices, replayed, differed = self._model.mesh.totals([self._choices, *counts])
        self._choices, self._compared = 0.0, []
        shares = {
            "routing_replayed": (replayed, round(choices)),
            "routing_differed": (differed, replayed),
        }
        return {name: part / whole for name, (part, whole) in shares.items() if whole}


def _own_inputs(
    batch: MicroBatch[Row], by_token: NDArray[np.int16]
) -> Iterator[tuple[Row, int, NDArray[np.int16]]]:
    """Each row, its first input that it shares with no earlier row, and its part of `by_token`."""
    start, targets = 0, 0
    for row in batch.rows:
        targets += len(row.targets)
        stop = max(start, int(batch.nodes[targets - 1]) + 1)  # a row ends on a target
        yield row, len(row.ids) - 1 - (stop - start), by_token[start:stop]
        start = stop


def _fill(part: NDArray[np.int16], first: int, turn: Turn | None) -> None:
    """With the inputs from position `first` on, each from the latest turn that computed it."""
    stop = first + len(part)
    while turn is not None and stop > first:
        inputs, routing = turn.new_inputs, turn.routing
        start = max(inputs.start, first)
        # A turn that was edited after it was sampled has a record of other tokens.
        if start < stop and routing is not None and routing.shape == (len(inputs), *part.shape[1:]):
            part[start - first : stop - first] = routing[start - inputs.start : stop - inputs.start]
        stop, turn = min(stop, inputs.start), turn.previous
