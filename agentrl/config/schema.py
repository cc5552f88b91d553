"""The recipe, section by section."""

from contextlib import suppress
from typing import Any, Self

from pydantic import ValidationError, model_validator
from pydantic_core import to_jsonable_python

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
from agentrl.config.references import Place, at, put
from agentrl.config.run import RunConfig
from agentrl.config.scoring import TEACHER, DistillConfig, ScorerConfig, ScoringModel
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
    distill: DistillConfig | None = None
    scorer: ScorerConfig | None = None
    loss: LossConfig = LossConfig()
    trainer: TrainerConfig = TrainerConfig()
    cluster: ClusterConfig = ClusterConfig()
    sft: SftConfig = SftConfig()
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()
    _references: dict[Place, str] = {}

    @model_validator(mode="after")
    def _mix_fits(self) -> Self:
        if self.mix and self.env is not None:
            raise ValueError("mix: set env or mix, not both (env=null unsets env)")
        if self.mix and self.run.epochs is not None:
            raise ValueError("run.epochs: a mix has no epochs. Set run.steps")
        for key in ("judge", "tasks", "advantage", "distill", "scorer") if self.mix else ():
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

    def scoring_models(self) -> dict[str, ScoringModel]:
        """Of one environment's recipe, by the name that a scorer asks for."""
        teacher = {} if self.distill is None else {TEACHER: self.distill}
        return {**teacher, **(self.scorer.models if self.scorer else {})}

    def all_scoring_models(self) -> dict[str, ScoringModel]:
        """By the key of their section."""
        sections: dict[str, Any] = {"": self} | {f"mix.{n}.": of for n, of in self.mix.items()}
        found = {f"{key}distill": own.distill for key, own in sections.items() if own.distill}
        for key, own in sections.items():
            models = own.scorer.models if own.scorer else {}
            found |= {f"{key}scorer.models.{name}": model for name, model in models.items()}
        return found

    def held_models(self) -> dict[str, ModelConfig]:
        """Those that the trainer loads beside the policy, by the key that names them."""
        return {
            f"{key}.model": ModelConfig(path=own.model, hub=self.model.hub)
            for key, own in self.all_scoring_models().items()
            if own.is_held
        }

    @property
    def references(self) -> dict[Place, str]:
        """The `${...}` that are stored in place of their values."""
        return self._references

    def keep_references(self, references: dict[Place, str]) -> None:
        """Only where text is valid: a number or a choice is no secret, and readers need it."""
        tree = self.model_dump()
        self._references = {p: text for p, text in references.items() if _has(tree, p)}
        while self._references and (refused := self._refused_references()):
            self._references = {p: text for p, text in self._references.items() if p not in refused}
        stored = self.storable()
        if self.env is not None:
            self.env._storable_options = stored["env"]["options"]
        for name, member in self.mix.items():
            member.env._storable_options = stored["mix"][name]["env"]["options"]

    def storable(self) -> dict[str, Any]:
        """The resolved recipe as plain data, without secrets and what variables hold."""
        tree = without_secrets(_plain(self.model_dump()))
        for place, text in self._references.items():
            put(tree, place, text)
        tree["run"]["accept"] = []  # it is for one start
        return tree

    def _refused_references(self) -> set[Place]:
        try:
            self.model_validate(self.storable())
        except ValidationError as error:
            places = [problem["loc"] for problem in error.errors()]
            return {
                own
                for own in self._references
                if any(own[: len(p)] == p[: len(own)] for p in places)
                and (len(own) < 3 or "options" not in own[:-1])
            }
        return set()


def _has(tree: Any, place: Place) -> bool:
    with suppress(LookupError, TypeError):
        return at(tree, place) is not None
    return False


def _plain(value: Any) -> Any:
    """Unlike JSON, it keeps keys that are numbers, and infinity."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if type(value) in (str, int, float) else to_jsonable_python(value)
