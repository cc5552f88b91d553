"""The recipe, section by section."""

from typing import Any

from agentrl.config.cluster import ClusterConfig
from agentrl.config.credit import AdvantageConfig
from agentrl.config.engine import EngineConfig
from agentrl.config.loss import LossConfig
from agentrl.config.playing import (
    AgentConfig,
    EnvConfig,
    EvalConfig,
    JudgeConfig,
    RolloutConfig,
    TasksConfig,
)
from agentrl.config.run import RunConfig
from agentrl.config.section import Section, without_secrets
from agentrl.config.training import ModelConfig, SftConfig, TrainerConfig


class Recipe(Section):
    model: ModelConfig
    env: EnvConfig | None = None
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

    def storable(self) -> dict[str, Any]:
        """The resolved recipe as plain data, without secrets."""
        return without_secrets(self.model_dump(mode="json"))
