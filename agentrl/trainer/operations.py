"""The floating-point operations that a model needs, as MFU counts them: none twice."""

from typing import Any, NamedTuple, Self

import numpy as np

from agentrl.model.families import Family
from agentrl.trainer.packing import MicroBatch


class Operations(NamedTuple):
    """Of a forward pass."""

    per_token: int
    per_pair: int
    """Of a query and a key that it sees."""
    per_head_position: int
    window: int | None

    @classmethod
    def of(cls, family: Family, module: Any) -> Self:
        def matrices(part: Any) -> int:
            return sum(weight.numel() for weight in part.parameters() if weight.ndim > 1)

        config, parts, cache = family.config, family.parts(module), family.cache
        routed = sum(matrices(experts) for experts in parts.experts if experts is not None)
        idle = routed and routed - routed * family.experts_per_token // family.experts
        return cls(
            2 * (matrices(parts.body.layers) - idle),
            4 * family.heads.queries * family.heads.size * len(cache.attention_layers),
            2 * config.hidden_size * config.vocab_size,
            cache.window,
        )

    def with_weights(self, tokens: float, head_positions: float) -> float:
        return tokens * self.per_token + head_positions * self.per_head_position

    def in_pass(self, batch: MicroBatch[Any], backward: bool, is_frozen: bool = False) -> int:
        """A backward pass takes two products for each, or one where the weight `is_frozen`."""
        pairs = int(np.minimum(batch.layout.positions() + 1, self.window or np.inf).sum())
        products = self.with_weights(len(batch.tokens), len(np.unique(batch.nodes)))
        passes = 3 if backward else 1
        return int(products * (passes - (backward and is_frozen)) + passes * pairs * self.per_pair)
