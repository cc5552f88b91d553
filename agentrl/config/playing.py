"""Recipe keys for what is played, and how."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from agentrl.config.section import (
    MAX_EPISODES,
    Count,
    Options,
    Section,
    Share,
    SmallCount,
    Text,
    Url,
)
from agentrl.redaction import without_secrets

DEFAULT_CONTEXT = 4096
ROLE_NAME = r"^[\w-]+$"
_LEAST_CONCURRENCY = 256


class AgentConfig(Section):
    id: Text = "chat"
    """A registered name, `module:Class` or `path/to/file.py:Class`."""
    options: Options = {}
    """Arguments of the agent's constructor."""


class PlayerConfig(Section):
    model: Text | None = None
    """A fixed model's name or folder, to load beside the policy. With `url`, its name there."""
    url: Url | None = None
    """An OpenAI-compatible endpoint that serves `model`."""
    api_key: Text | None = None
    """For `url`. Best given as `${oc.env:NAME}`."""
    temperature: NonNegativeFloat | None = None
    """For `model`. By default 1, and 0 is greedy."""
    max_turn_tokens: PositiveInt | None = None
    """For `model`. By default `rollout.max_turn_tokens`."""
    agent: AgentConfig | None = None
    """For `model`. By default the recipe's `agent` for an opponent, and `chat` in `players`."""
    function: Text | None = None
    """In place of a model: `file.py:name` or `module:name`, called as `(messages, info, rng)`."""
    skill: Share | None = None
    """In place of a model: the environment's teacher plays, with this skill."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(map(self.differs, ("model", "function", "skill"))) != 1:
            raise ValueError("set exactly one of model, function and skill (null unsets one)")
        for key in ("url", "temperature", "max_turn_tokens", "agent"):
            if self.differs(key) and self.model is None:
                raise ValueError(f"{key} needs model")
        if self.api_key is not None and self.url is None:
            raise ValueError("api_key needs url")
        return self


class EnvConfig(Section):
    id: Text
    """A registered name, `module:Class` or `path/to/file.py:Class`. Or an async function, named
    in the same way, that plays through the gateway, or a class whose instances are one."""
    options: Options = {}
    """Arguments of the environment's constructor."""
    timeout: PositiveFloat = 60
    """Seconds for one call of the environment or the agent, or a function between its calls."""
    runs_in: Literal["loop", "thread", "process", "ray"] = "loop"
    """`thread` suits calls that block, `process` those that compute, `ray` a whole cluster."""
    workers: SmallCount = 16
    """With `process` or `ray`: the most processes, and so the most episodes in play. A gateway
    function has one process for all."""
    python: Text | None = None
    """With `process` or `ray`: another Python to run the environment in."""
    players: dict[Annotated[str, Field(pattern=ROLE_NAME)], PlayerConfig] = {}
    """The roles that the policy never plays, such as a simulated user, each with its player."""
    opponent: PlayerConfig | None = None
    """The policy takes each of its roles in turn, and this player the others. Without it, the
    policy plays them all in one game."""
    eval_opponent: PlayerConfig | None = None
    """The same for evaluation. By default `opponent`."""
    _storable_options: dict[str, Any] | None = None

    @property
    def fixed_players(self) -> dict[str, PlayerConfig]:
        """By their key in this section."""
        named = {f"players.{role}": player for role, player in self.players.items()}
        opponents = {"opponent": self.opponent, "eval_opponent": self.eval_opponent}
        return named | {key: player for key, player in opponents.items() if player is not None}

    @property
    def storable_options(self) -> dict[str, Any]:
        return self._storable_options or without_secrets(self.options)

    @model_validator(mode="after")
    def _only_for_processes(self) -> Self:
        changed = self.differs("python") or self.differs("workers")
        if changed and self.runs_in not in ("process", "ray"):
            raise ValueError("python and workers need runs_in: process, or ray")
        return self


class JudgeConfig(Section):
    url: Url
    """An OpenAI-compatible endpoint, whose score is added to the reward."""
    model: Text
    """The judge's name there."""
    api_key: Text | None = None
    """Best given as `${oc.env:NAME}`."""
    kind: Literal["chat", "reward_model"] = "chat"
    """A chat model that writes a score, or a reward model behind vLLM's `/pooling`."""
    scope: Literal["episode", "turn", "group"] = "episode"
    """It scores each episode or each turn, or it ranks the episodes of each group."""
    prompt: Text | None = None
    """For `chat`: a template that sees `messages` and `task`, and asks for `Score: X`, 0 to 1. For
    a group it sees `episodes` and `task`, and asks for `Ranking: 2 > 1 = 3`."""
    weight: float = 1.0
    """Multiplies the score."""
    timeout: PositiveFloat = 120
    """Seconds for each attempt, and for a rate limit that lets no request through."""

    @model_validator(mode="after")
    def _prompt_is_for_chat(self) -> Self:
        if self.prompt is not None and self.kind != "chat":
            raise ValueError("a reward model takes no prompt")
        if self.scope == "group" and self.kind != "chat":
            raise ValueError("a reward model scores one chat, and cannot rank a group")
        return self


class CurriculumConfig(Section):
    floor: Annotated[float, Field(ge=0.01, lt=1)] = 0.1
    """The least chance that a row is played when its turn comes, however flat its groups were."""
    memory: Annotated[float, Field(ge=0, le=0.99)] = 0.25
    """The weight that a row's chance keeps with each new group. The rest is 0 if that was flat."""


class TasksConfig(Section):
    train: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    """A file, folder, glob or Hugging Face data set, or a list of them. Else tasks are seeds."""
    eval: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    """The same for evaluation. Without it, a tenth of `train`, up to 64 tasks, is held out."""
    columns: dict[Text, Text] = {}
    """Columns to add from others, such as `{prompt: text, answer: meta.gold}`."""
    drop_duplicates: bool = False
    """Keep only the first of the rows that are equal apart from an index."""
    curriculum: CurriculumConfig | None = None


class BranchingConfig(Section):
    roots: Count | None = None
    """Episodes of a group that are played whole, by default half. The rest branch from these."""
    at: Literal["random", "surprise"] = "random"
    """The turns to sample again: any, or those whose replies had the lowest mean log-prob."""


class RolloutConfig(Section):
    tasks_per_step: Count = 4
    """Groups in each training step."""
    group_size: Count = 8
    """Episodes of each task."""
    branching: BranchingConfig | None = None
    max_turns: PositiveInt = 16
    """Replies in an episode."""
    max_turn_tokens: PositiveInt = 128
    """Tokens in a reply."""
    max_context: Annotated[int, Field(ge=2)] | None = None
    """Tokens in a context and its reply. By default the model's window, up to 4,096."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of the log-probs in the loss."""
    top_k: PositiveInt | None = None
    """Sample among this many likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that together reach this probability."""
    min_p: Share = 0.0
    """Drop tokens that are less likely than this share of the likeliest."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, discourages tokens that are in the context or the reply. Not for `train`."""
    stop: list[Text] = []
    """Strings that end a reply. The reply's text includes the string."""
    concurrency: PositiveInt | None = None
    """Episodes in play at once. By default `engine.max_requests` for each vLLM server, and at
    least 256."""
    max_refills: NonNegativeInt = 3
    """How often a step may draw new tasks in place of groups that failed or were dropped. On vLLM
    they start ahead of need."""
    max_failed_share: Share = 0.25
    """Training stops once more than this share of the episodes has failed in 3 steps in a row."""
    max_staleness: NonNegativeInt = 0
    """Steps by which a trained turn may lag. Above 0, vLLM samples while the trainer works."""

    def in_play(self, capacity: int | None = None) -> int:
        """`capacity` is the engine's."""
        return self.concurrency or max(_LEAST_CONCURRENCY, capacity or 0)

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        if self.tasks_per_step * self.group_size * (1 + self.max_staleness) > MAX_EPISODES:
            raise ValueError(
                f"tasks_per_step x group_size x (1 + max_staleness) is at most {MAX_EPISODES:,}"
            )
        if self.branching is not None and (self.branching.roots or 1) >= self.group_size:
            raise ValueError("branching needs fewer roots than group_size")
        return self


class EvalConfig(Section):
    tasks: Annotated[int, Field(ge=0, le=MAX_EPISODES)] | None = None
    """The most tasks. By default all of `tasks.eval`, or else 64. With 0, training skips it."""
    samples: Count = 1
    """Episodes of each task: the k of avg@k and pass@k."""
    every: PositiveInt | None = None
    """Steps between evaluations, besides those before and after training."""
    temperature: NonNegativeFloat | None = None
    """By default `rollout.temperature`. 0 is greedy."""
    top_k: PositiveInt | None = None
    """By default `rollout.top_k`."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """By default `rollout.top_p`."""
    min_p: Share | None = None
    """By default `rollout.min_p`."""
    repetition_penalty: PositiveFloat | None = None
    """By default `rollout.repetition_penalty`."""
    max_turn_tokens: PositiveInt | None = None
    """By default `rollout.max_turn_tokens`."""
    url: Url | None = None
    """For `agentrl eval`: an OpenAI-compatible endpoint that serves a model named `model.path`."""
    api_key: Text | None = None
    """For `eval.url`."""

    def applied_to(self, rollout: RolloutConfig) -> RolloutConfig:
        own = self.model_dump(include=set(RolloutConfig.model_fields), exclude_none=True)
        return rollout.model_copy(update=own)
