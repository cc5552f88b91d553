"""How many parameters a model has, and where."""

from typing import Any, NamedTuple, Self

from agentrl.model.families import Family


class Parameters(NamedTuple):
    """Counts, for all ranks together."""

    total: int
    trained: int
    layer: int
    """In the largest layer, without its experts."""
    experts: int

    @classmethod
    def of(cls, family: Family, module: Any) -> Self:
        def count(part: Any) -> int:
            return 0 if part is None else sum(weight.numel() for weight in part.parameters())

        parts = family.parts(module)
        sizes = zip(map(count, parts.layers), map(count, parts.experts), strict=True)
        largest, experts = max(sizes)
        trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        return cls(count(module), trained, largest - experts, experts)
