"""A model that only scores: the KL reference, or a teacher."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from agentrl.config.training import TrainerConfig
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.devices.parking import Parking
from agentrl.model.hf.files import ModelFiles
from agentrl.trainer.balancing import rank_batches
from agentrl.trainer.head import score
from agentrl.trainer.packing import by_row
from agentrl.trainer.rows import Floats, Targets


class FrozenModel:
    def __init__(self, files: ModelFiles, build: Build, rests_on_host: bool) -> None:
        self._model = Decoder(files, replace(build, checkpointing=False, lora=None))
        self._model.module.requires_grad_(False)
        self.parking = Parking(self._model.weights().values(), build)
        self._rests_on_host = rests_on_host
        self._put_away()

    @contextmanager
    def at_hand(self) -> Iterator[Decoder]:
        self.parking.fetch()
        yield self._model
        self._put_away()

    def _put_away(self) -> None:
        if self._rests_on_host:
            self.parking.park()


@torch.no_grad()
def score_rows(
    model: Decoder, rows: Sequence[Targets], temperature: float, config: TrainerConfig
) -> tuple[list[Floats], int]:
    """Each row's log-probs above its entropies, and the tokens that all of this took."""
    numbers, found = {row: number for number, row in enumerate(rows)}, dict[int, Floats]()
    batches = rank_batches(rows, model, config)
    for batch in batches:
        scores = score(model, batch, temperature)
        for row, both in by_row(batch, torch.stack([scores.logprobs, scores.entropy], dim=1)):
            found[numbers[row]] = np.transpose(both)
    found = {n: own for part in model.mesh.from_data_ranks(found) for n, own in part.items()}
    tokens = sum(branch.keys - branch.shared for tree in batches.trees for branch in tree)
    return [found[number] for number in range(len(rows))], tokens
