"""The recipe, section by section."""

from typing import Any, Self

from pydantic import model_validator

from agentrl.config.cluster import ClusterConfig
from agentrl.config.credit import AdvantageConfig
from agentrl.config.engine import EngineConfig
from agentrl.config.loss import LossConfig
from agentrl.config.mix import Mix
from agentrl.config.playing import (
    AgentConfig,
    EnvConfig,
    EvalConfig,
    JudgeConfig,
    RolloutConfig,
    TasksConfig,
)
from agentrl.config.run import RunConfig
from agentrl.config.section import Section
from agentrl.config.training import ModelConfig, SftConfig, TrainerConfig
from agentrl.redaction import without_secrets


class Recipe(Section):
    model: ModelConfig
    env: EnvConfig | None = None
    mix: Mix = {}
    """Several environments, each under a name of your choice, in place of `env`."""
    agent: AgentConfig = AgentConfig()
    judge: JudgeConfig | None = None
    tasks: TasksConfig = TasksConfig()
    rollout: RolloutConfig = RolloutConfig()
    engine: EngineConfig = EngineConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    loss: LossConfig = LossConfig()
    trainer: TrainerConfig = TrainerConfig()
    cluster: ClusterConfig = ClusterConfig()
    sft: SftConfig = SftConfig()
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _mix_fits(self) -> Self:
        if self.mix and self.env is not None:
            raise ValueError("mix: set env or mix, not both (env=null unsets env)")
        if self.mix and self.run.epochs is not None:
            raise ValueError("run.epochs: a mix has no epochs. Set run.steps")
        for key in ("judge", "tasks", "advantage") if self.mix else ():
            if self.differs(key) and all(
                getattr(member, key) is not None for member in self.mix.values()
            ):
                raise ValueError(f"{key}: every member has its own. Set mix.NAME.{key}")
        for name, member in self.mix.items():
            if (member.rollout.max_context or 0) > (self.rollout.max_context or 0):
                raise ValueError(
                    f"mix.{name}.rollout.max_context: set rollout.max_context to "
                    f"{member.rollout.max_context} or more, since all share one engine"
                )
        return self

    def members(self) -> dict[str | None, Self]:
        """A recipe for each environment alone, by its name in the mix; without a mix, by None."""
        alone: dict[str | None, Self] = {}
        for name, member in self.mix.items():
            own = {key: value for key, value in member if key != "weight" and value is not None}
            limits = self.rollout.model_copy(update=member.rollout.model_dump(exclude_none=True))
            alone[name] = self.model_copy(update=own | {"rollout": limits, "mix": {}})
        return alone or {None: self}

    def storable(self) -> dict[str, Any]:
        """The resolved recipe as plain data, without secrets."""
        return without_secrets(self.model_dump(mode="json"))
