"""What a loss sees. Only trained tokens get here, so nothing needs a mask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

_MAX_EXPONENT = 20.0

Unit = Literal["turn", "episode"]


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """What a `loss.policy` function receives. Each tensor has one entry for each trained token."""

    ids: Tensor
    """The token ids."""
    logprobs: Tensor
    """The log-probabilities under the current weights, with gradients."""
    entropy: Tensor
    """The entropy of the whole distribution, with gradients."""
    advantages: Tensor
    """The advantages."""
    old_logprobs: Tensor
    """The trainer's log-probabilities from before the training step's first update."""
    whole_logprobs: Tensor
    """`logprobs` without top-k, top-p or min-p. Compare these with `reference_logprobs`."""
    turns: Tensor
    """A number that the tokens of one turn share."""
    episodes: Tensor
    """A number that the tokens of one episode share."""
    weights: Tensor
    """What the trainer multiplies the token's loss by."""
    reference_logprobs: Tensor | None = None
    """The starting model's log-probabilities, if the loss has a KL term."""
    engine_log_ratio: Tensor | None = None
    """The trainer's old log-prob minus the engine's, both after temperature and truncation."""
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    """The turns' `columns` by name, except those for the advantage and the weight."""
    sequence: Unit | None = None
    """`loss.sequence`. Only with `episode` are all of an episode's tokens here."""

    @property
    def ratio(self) -> Tensor:
        """`exp(logprobs - old_logprobs)`, with gradients."""
        return bounded_exp(self.logprobs - self.old_logprobs)

    @property
    def sequence_log_ratio(self) -> Tensor | None:
        """The mean of `logprobs - old_logprobs` over the token's `loss.sequence`. No gradient."""
        if self.sequence is None:
            return None
        return self.mean(self.logprobs.detach() - self.old_logprobs, over=self.sequence)

    def sum(self, values: Tensor, over: Unit) -> Tensor:
        """Return for each token the sum of `values` over its `"turn"` or its `"episode"`."""
        if over not in ("turn", "episode"):
            raise ValueError(f"`over` is 'turn' or 'episode', got {over!r}")
        if over == "episode" and self.sequence != "episode":
            raise ValueError("an episode may span micro-batches. Set loss.sequence=episode")
        numbers, values = self.turns if over == "turn" else self.episodes, values.float()
        return values.new_zeros(int(numbers.max()) + 1).index_add(0, numbers, values)[numbers]

    def mean(self, values: Tensor, over: Unit) -> Tensor:
        """Return for each token the mean of `values` over its `"turn"` or its `"episode"`."""
        return self.sum(values, over) / self.sum(torch.ones_like(values), over)

    def joined(self, others: Sequence[Self]) -> Self:
        device = self.logprobs.device
        if not others:
            return self
        return self.mapped(lambda *parts: torch.cat([part.to(device) for part in parts]), *others)

    def mapped(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """`change` gets each tensor, followed by the others' of that name."""
        everyone = [self, *others]
        tensors = (name for name, value in vars(self).items() if isinstance(value, Tensor))
        changed = {name: change(*(getattr(each, name) for each in everyone)) for name in tensors}
        columns = {n: change(*(each.columns[n] for each in everyone)) for n in self.columns}
        return replace(self, columns=columns, **changed)  # type: ignore[arg-type]


def bounded_exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp()
