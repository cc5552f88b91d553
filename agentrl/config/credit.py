"""Recipe keys for turning rewards into advantages."""

from typing import Any

from agentrl.config.section import Section, Share, Text


class AdvantageConfig(Section):
    estimator: Text = "grpo"
    """`grpo` or `per_step`."""
    normalize: bool | None = None
    """Divide by the group's standard deviation. On by default."""
    gamma: Share | None = None
    """The discount for each turn, for `per_step`. 1 by default."""
    drop_flat_groups: bool = False
    """Replace groups whose advantages are all zero with new tasks."""

    def estimator_options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"estimator", "drop_flat_groups"}, exclude_none=True)
