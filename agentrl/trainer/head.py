"""The output head, in chunks and only on tokens that predict a target."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentrl.model.decoder import Decoder
from agentrl.trainer.packing import MicroBatch

_LOGITS_PER_CHUNK = 2**24


class Scores(NamedTuple):
    """A number for each target of a micro-batch."""

    logprobs: Tensor
    """At the sampling temperature."""
    entropy: Tensor
    plain_logprobs: Tensor
    """At temperature 1, to compare with the engine's. No gradient."""


def score(
    model: Decoder, batch: MicroBatch, temperature: float, entropy_gradient: bool = False
) -> Scores:
    def run_chunk(hidden_UD: Tensor, row_T: Tensor, label_T: Tensor) -> tuple[Tensor, ...]:
        logits_UV = model.logits(hidden_UD)
        logprobs_UV = (logits_UV if temperature == 1 else logits_UV / temperature).log_softmax(1)
        with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
            # Clamped, since a token of probability 0 would add 0 * -inf.
            entropy_U = -(logprobs_UV.exp() * logprobs_UV.clamp(min=-1e4)).sum(1)
        with torch.no_grad():
            plain_T = (logprobs_UV if temperature == 1 else logits_UV.log_softmax(1))[
                row_T, label_T
            ]
        return logprobs_UV[row_T, label_T], entropy_U[row_T], plain_T

    nodes, row_of_target = np.unique(batch.nodes, return_inverse=True)
    hidden_UD = model.hidden(batch.tokens, batch.layout)[torch.from_numpy(nodes)]
    size = max(1, _LOGITS_PER_CHUNK // model.config.vocab_size)
    # A lone chunk's logits may as well be kept; otherwise the backward pass computes each again.
    recompute = len(nodes) > size and torch.is_grad_enabled()
    results, places = [], []
    for number, chunk_UD in enumerate(hidden_UD.split(size)):
        place = np.flatnonzero(row_of_target // size == number)
        index = torch.from_numpy(row_of_target[place] % size), torch.from_numpy(batch.labels[place])
        results.append(
            checkpoint(run_chunk, chunk_UD, *index, use_reentrant=False, preserve_rng_state=False)
            if recompute
            else run_chunk(chunk_UD, *index)
        )
        places.append(place)
    order = torch.from_numpy(np.argsort(np.concatenate(places)))
    return Scores(*(torch.cat(parts)[order] for parts in zip(*results, strict=True)))
