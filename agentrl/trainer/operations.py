"""The floating-point operations that a model needs, as MFU counts them: none twice."""

from collections import Counter
from typing import Any, NamedTuple, Self

import numpy as np

from agentrl.model.families import Family
from agentrl.trainer.packing import MicroBatch


class Operations(NamedTuple):
    """Of a forward pass."""

    per_token: int
    per_pair: int
    """Of a query and a key that it sees, in one layer."""
    per_head_position: int
    windows: Counter[int | None]
    """How many attention layers have each limit on the keys that a query sees."""

    @classmethod
    def of(cls, family: Family, module: Any) -> Self:
        def matrices(part: Any) -> int:
            return sum(weight.numel() for weight in part.parameters() if weight.ndim > 1)

        config, parts, cache = family.config, family.parts(module), family.cache
        routed = sum(matrices(experts) for experts in parts.experts if experts is not None)
        idle = routed and routed - routed * family.experts_per_token // family.experts
        kinds = getattr(config, "layer_types", None) or ()
        unlimited = {layer for layer, kind in enumerate(kinds) if kind == "full_attention"}
        return cls(
            2 * (matrices(parts.body.layers) - idle),
            4 * family.heads.queries * family.heads.size,
            2 * config.hidden_size * config.vocab_size,
            Counter(None if n in unlimited else cache.window for n in cache.attention_layers),
        )

    def with_weights(self, tokens: float, head_positions: float) -> float:
        return tokens * self.per_token + head_positions * self.per_head_position

    def in_pass(self, batch: MicroBatch[Any], backward: bool, is_frozen: bool = False) -> int:
        """A backward pass takes two products for each, or one where the weight `is_frozen`."""
        keys = batch.layout.positions() + 1
        pairs = sum(
            n * int(np.minimum(keys, most or np.inf).sum()) for most, n in self.windows.items()
        )
        products = self.with_weights(len(batch.tokens), len(np.unique(batch.nodes)))
        passes = 3 if backward else 1
        return int(products * (passes - (backward and is_frozen)) + passes * pairs * self.per_pair)
