"""The output head, in chunks and only on tokens that predict a target."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentrl.engines.protocol import TOP_LOGPROBS, Sampling
from agentrl.engines.sampling import estimate_drawn
from agentrl.model.attention import Ints
from agentrl.model.decoder import Decoder
from agentrl.model.mixing import Project
from agentrl.trainer.packing import MicroBatch
from agentrl.trainer.truncation import KeptTokens

_LOGITS_PER_CHUNK = 2**25
_LOGITS_PER_CHUNK_ON_ACCELERATORS = 2**27
_LOGITS_IN_CPU_CACHE = 2**18
_LONGER_WITH_A_KERNEL = 2

_Reader = Callable[[Tensor, Project, Ints, Ints], Tensor]
"""From hidden states, the head, and each target's row and label, to a column for each target."""


class Scores(NamedTuple):
    """A number for each target of a micro-batch."""

    logprobs: Tensor
    """Of the distribution that was sampled."""
    whole_logprobs: Tensor
    """At the sampling temperature, with nothing truncated."""
    entropy: Tensor
    plain_logprobs: Tensor
    """At temperature 1, to compare with the engine's. No gradient."""
    drawn_logprobs: Tensor
    """Estimated as the engine's are, if the rows have those. No gradient."""


def logits_per_chunk(device: str) -> int:
    return _LOGITS_PER_CHUNK if device == "cpu" else _LOGITS_PER_CHUNK_ON_ACCELERATORS


def score(
    model: Decoder,
    batch: MicroBatch[Any],
    temperature: float,
    entropy_gradient: bool = False,
    kept: KeptTokens | None = None,
    drawn_as: Sampling | None = None,
) -> Scores:
    # Truncation needs the whole distribution, which the kernel never writes down.
    kernel = model.build.kernels.logprobs if kept is None else None

    def unfused(number: int, logits_UV: Tensor, row_T: Tensor, label_T: Tensor) -> list[Tensor]:
        logprobs_UV = (logits_UV if temperature == 1 else logits_UV / temperature).log_softmax(1)
        sampled_T = whole_T = logprobs_UV[row_T, label_T]
        if kept is not None:
            sampled_T = whole_T - kept.log_mass(number, logits_UV, logprobs_UV, row_T, label_T)
        with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
            entropy_U = _entropy(logprobs_UV)
        with torch.no_grad():
            plain_T = (logprobs_UV if temperature == 1 else logits_UV.log_softmax(1))[
                row_T, label_T
            ]
        return [sampled_T, whole_T, entropy_U[row_T], plain_T]

    def run_chunk(
        project: Project, number: int, hidden_UD: Tensor, row_T: Tensor, label_T: Tensor
    ) -> Tensor:
        logits_UV = project(hidden_UD)
        if kernel is None:
            logits_UV = logits_UV.float()
            *scores, plain_T = unfused(number, logits_UV, row_T, label_T)
        else:
            whole_T, entropy_T, plain_T = kernel(logits_UV, row_T, label_T, temperature)
            scores = [whole_T, whole_T, entropy_T if entropy_gradient else entropy_T.detach()]
        drawn_T = plain_T = plain_T.detach()
        if drawn_as is not None:
            with torch.no_grad():
                top_UK = logits_UV.topk(min(TOP_LOGPROBS, logits_UV.shape[1])).values.float()
                above_TK = top_UK[row_T] - logits_UV[row_T, label_T, None]
                drawn_T = estimate_drawn(plain_T[:, None] + above_TK, plain_T, drawn_as)
        return torch.stack([*scores, plain_T, drawn_T])

    def read(hidden_UD: Tensor, project: Project, rows: Ints, labels: Ints) -> Tensor:
        size = max(1, logits_per_chunk(model.device.type) // model.config.vocab_size)
        size *= 1 if kernel is None else _LONGER_WITH_A_KERNEL
        # A lone chunk's logits may as well be kept; else the backward pass computes each again.
        recompute = len(hidden_UD) > size and torch.is_grad_enabled()
        order, results = np.argsort(rows, kind="stable"), []
        row_T, label_T, back_T = _on(model, rows[order] % size, labels[order], np.argsort(order))
        counts = np.bincount(rows // size, minlength=1).tolist()
        chunks = zip(hidden_UD.split(size), row_T.split(counts), label_T.split(counts), strict=True)
        for number, chunk in enumerate(chunks):
            inputs = project, number, *chunk
            results.append(
                checkpoint(run_chunk, *inputs, use_reentrant=False, preserve_rng_state=False)
                if recompute
                else run_chunk(*inputs)
            )
        return torch.cat(results, 1).index_select(1, back_T)

    logprobs, whole, entropy, plain, drawn = _at_targets(model, batch, read)
    return Scores(logprobs, whole, entropy, plain.detach(), drawn.detach())


def _entropy(logprobs_UV: Tensor) -> Tensor:
    size = max(1, _LOGITS_IN_CPU_CACHE // logprobs_UV.shape[1])
    parts = logprobs_UV.split(size) if logprobs_UV.is_cpu else [logprobs_UV]
    # Clamped, since a token of probability 0 would add 0 * -inf.
    return -torch.cat([(part.exp() * part.clamp(min=-1e4)).sum(1) for part in parts])


def values(critic: Decoder, batch: MicroBatch[Any]) -> Tensor:
    def read(hidden_UD: Tensor, project: Project, rows: Ints, labels: Ints) -> Tensor:
        return project(hidden_UD).float().index_select(0, *_on(critic, rows)).T

    return _at_targets(critic, batch, read)[0]


def _at_targets(model: Decoder, batch: MicroBatch[Any], reader: _Reader) -> Tensor:
    """A target is read by the context rank that holds its node, and all of them get the result."""
    own = model.own_tokens(len(batch.tokens))
    places = np.flatnonzero((batch.nodes >= own.start) & (batch.nodes < own.stop))
    nodes, rows = np.unique(batch.nodes[places] - own.start, return_inverse=True)
    if not len(nodes):  # the head must still run, since the other ranks wait for its gradient
        nodes = np.zeros(1, dtype=np.int64)

    def read(hidden_TD: Tensor, project: Project) -> Tensor:
        hidden_UD = hidden_TD.index_select(0, *_on(model, nodes))
        part = reader(hidden_UD, project, rows, batch.labels[places])
        (index,) = _on(model, places)
        return part.new_zeros(len(part), len(batch.nodes)).index_copy(1, index, part)

    return model.mesh.sum_over_context(model.run(batch.tokens, batch.layout, read))


def _on(model: Decoder, *arrays: Ints) -> list[Tensor]:
    # A blocking copy would wait for all the layers, and then leave the device idle.
    return [torch.as_tensor(array).to(model.device, non_blocking=True) for array in arrays]
