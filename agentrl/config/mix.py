"""Recipe keys for several environments in one run."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from agentrl.config.credit import AdvantageConfig
from agentrl.config.playing import AgentConfig, EnvConfig, JudgeConfig, TasksConfig
from agentrl.config.scoring import DistillConfig, ScorerConfig
from agentrl.config.section import Section, Text


class MemberLimits(Section):
    max_turns: PositiveInt | None = None
    """By default `rollout.max_turns`."""
    max_turn_tokens: PositiveInt | None = None
    """By default `rollout.max_turn_tokens`."""
    max_context: Annotated[int, Field(ge=2)] | None = None
    """By default `rollout.max_context`, which must be set and no smaller."""
    stop: list[Text] | None = None
    """By default `rollout.stop`."""


class MemberConfig(Section):
    weight: PositiveFloat = 1.0
    """Its share of the training tasks, relative to the others' weights."""
    env: EnvConfig
    """The keys of `env`."""
    agent: AgentConfig | None = None
    """Takes the place of `agent`."""
    judge: JudgeConfig | None = None
    """Takes the place of `judge`."""
    tasks: TasksConfig | None = None
    """Takes the place of `tasks`."""
    advantage: AdvantageConfig | None = None
    """Takes the place of `advantage`."""
    distill: DistillConfig | None = None
    """Takes the place of `distill`."""
    scorer: ScorerConfig | None = None
    """Takes the place of `scorer`."""
    rollout: MemberLimits = MemberLimits()


def _in_order_of_name(members: Any) -> Any:
    """So that the order of the lines decides nothing. null drops what an extended recipe set."""
    if not isinstance(members, dict):
        return {} if members is None else members
    return {name: members[name] for name in sorted(members, key=str) if members[name] is not None}


Mix = Annotated[
    dict[Annotated[str, Field(pattern=r"^[\w-]+$")], MemberConfig],
    BeforeValidator(_in_order_of_name),
]
