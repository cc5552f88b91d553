"""Log-probs under top-k, top-p and min-p. U positions predict T targets from V tokens."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from agentrl.engines.protocol import Sampling
from agentrl.engines.sampling import distribution

_POSITIONS_TO_SORT = 64


@dataclass
class KeptTokens:
    """Of one micro-batch. They are those of its first pass, so a ratio compares like with like."""

    sampling: Sampling
    _by_chunk: dict[int, Tensor] = field(default_factory=dict)

    def log_mass(
        self, chunk: int, logits_UV: Tensor, logprobs_UV: Tensor, row_T: Tensor, label_T: Tensor
    ) -> Tensor:
        """Of the tokens that could be drawn, among which the one that was drawn always counts."""
        if chunk not in self._by_chunk:
            parts = logits_UV.detach().split(_POSITIONS_TO_SORT)
            found_UV = torch.cat([distribution(part, self.sampling, ()) > 0 for part in parts])
            self._by_chunk[chunk] = found_UV.flatten().nonzero()[:, 0].int().cpu()
        kept_UV = torch.zeros_like(logprobs_UV, dtype=torch.bool).contiguous()
        kept_UV.view(-1)[self._by_chunk[chunk].to(kept_UV.device)] = True
        mass_U = logprobs_UV.masked_fill(~kept_UV, -torch.inf).logsumexp(1)
        extra_T = logprobs_UV[row_T, label_T].masked_fill(kept_UV[row_T, label_T], -torch.inf)
        return torch.logaddexp(mass_U[row_T], extra_T)
