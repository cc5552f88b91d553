"""Recipe keys for turning rewards into advantages."""

from typing import Any, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from agentrl.config.section import Options, Section, Share, Text

# The built-in estimators' options. Any estimator that has such an argument takes the key.
SHARED_OPTIONS = frozenset(
    {"normalize", "gamma", "gae_lambda", "step_weight", "weigh_by_turns", "group_baseline"}
)


class AdvantageConfig(Section):
    estimator: Text = "grpo"
    """`grpo`, `rloo`, `reinforce_pp`, `per_step`, `gigpo`, `graph`, `tree`, `igpo`, `turn_gae`,
    `none`, or `file.py:function`."""
    normalize: bool | None = None
    """Divide by the standard deviation. On by default, except for `turn_gae`; not for `rloo`."""
    gamma: Share | None = None
    """The discount for each turn: 0.95 for `gigpo` and `graph`, else 1. Not for `grpo`, `rloo`
    and `tree`."""
    gae_lambda: Share | None = None
    """For `turn_gae`: 0 trusts the critic after one turn, and 1 never. 0.95 by default."""
    step_weight: NonNegativeFloat | None = None
    """For `gigpo` and `graph`: the weight of the advantage within a state. 1 by default."""
    weigh_by_turns: bool | None = None
    """For `gigpo`: standardize the totals over turns, as its authors' code does, not episodes."""
    group_baseline: bool | None = None
    """For `reinforce_pp`: take the group's mean return at each turn off before whitening."""
    options: Options = {}
    """Other arguments of the estimator."""
    drop_flat_groups: bool = False
    """Replace groups in which the rewards favour no episode, before length and KL count."""
    overlong_buffer: PositiveInt | None = None
    """Charge a reply for each of its tokens in the last this many that it has room for."""
    overlong_factor: PositiveFloat = 1.0
    """What a reply that fills `overlong_buffer` is charged."""

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        if self.overlong_buffer is None and self.overlong_factor != 1:
            raise ValueError("overlong_factor needs overlong_buffer")
        if misplaced := sorted(SHARED_OPTIONS.intersection(self.options)):
            raise ValueError(f"write options.{misplaced[0]} as advantage.{misplaced[0]}")
        return self

    def estimator_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(SHARED_OPTIONS), exclude_none=True) | self.options
