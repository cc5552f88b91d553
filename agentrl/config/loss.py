"""Recipe keys for the loss."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from agentrl.config.section import Options, Section, Share, Text

BUILT_IN_CLIPS = {"ppo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}


class LossConfig(Section):
    policy: Text = "ppo"
    """`ppo`, `gspo`, `cispo`, or `file.py:function`."""
    options: Options = {}
    """Arguments of your own loss."""
    clip_low: Share | None = None
    """The ratio is clipped below at 1 minus this: 0.2 for `ppo`, 3e-4 for `gspo`, 1 for `cispo`."""
    clip_high: NonNegativeFloat | None = None
    """The ratio is clipped above at 1 plus this: 0.2 for `ppo`, 4e-4 for `gspo`, 4 for `cispo`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """For `ppo`: under a negative advantage, the ratio counts up to this."""
    sequence: Literal["episode", "turn"] | None = None
    """What a sequence's ratio is taken over, for your own loss or `gspo` (`episode` by default).
    With `episode`, your loss sees whole episodes."""
    aggregation: Literal["token_mean", "episode_mean", "token_sum"] = "token_mean"
    """Over an optimizer step: the mean of tokens, or of episodes' means, or of episodes' sums."""
    divisor: PositiveFloat = 1.0
    """For `token_sum`: a constant that each episode's sum is divided by."""
    kl: NonNegativeFloat = 0.0
    """The weight of the divergence from the starting model."""
    kl_form: Literal["k1", "k2", "k3"] = "k3"
    """With d the log-ratio to the starting model: d, d² / 2, or exp(-d) + d - 1."""
    kl_in: Literal["loss", "reward"] = "loss"
    """`reward` charges each turn the sum over its tokens, before advantages are estimated."""
    entropy: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    engine_correction: Literal["none", "cap", "band"] | None = None
    """Weighs a token by the trainer's probability over the engine's. By default `cap` for vLLM."""
    engine_low: Share = 0.5
    """For `band`: a token whose weight is below this gets 0."""
    engine_high: Annotated[float, Field(ge=1)] = 2.0
    """`cap` limits the weight to this. Under `band`, a token whose weight is above it gets 0."""
    ratio_guard: Annotated[float, Field(gt=1)] | None = None
    """Skip an optimizer step whose mean ratio is above this."""

    @property
    def touches_every_turn(self) -> bool:
        """Even one whose advantage is 0."""
        return bool(self.is_users_own or self.entropy or (self.kl and self.kl_in == "loss"))

    @property
    def is_users_own(self) -> bool:
        return self.policy not in BUILT_IN_CLIPS

    @property
    def sequence_unit(self) -> Literal["episode", "turn"] | None:
        return self.sequence or ("episode" if self.policy == "gspo" else None)

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        own = self.is_users_own
        conditions = {
            "options": (own, "a policy of your own"),
            "clip_low": (not own, "a built-in policy"),
            "clip_high": (not own, "a built-in policy"),
            "dual_clip": (self.policy == "ppo" or self.dual_clip is None, "policy: ppo"),
            "sequence": (own or self.policy == "gspo", "policy: gspo, or your own"),
            "divisor": (self.aggregation == "token_sum", "aggregation: token_sum"),
            "kl_form": (self.kl > 0, "kl above 0"),
            "kl_in": (self.kl > 0, "kl above 0"),
            "engine_low": (self.engine_correction == "band", "engine_correction: band"),
            "engine_high": (self.engine_correction != "none", "an engine_correction"),
        }
        for key, (holds, condition) in conditions.items():
            if self.differs(key) and not holds:
                raise ValueError(f"{key} needs {condition}")
        return self
