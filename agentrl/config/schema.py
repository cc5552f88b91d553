"""Every recipe key, with its default and its meaning."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Url = Annotated[str, Field(pattern=r"^https?://")]
# null clears what an extended recipe set.
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: object, info: ValidationInfo) -> object:
        wanted = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and wanted not in (bool, bool | None):
            raise ValueError("this key is not a switch")
        return value


class ModelConfig(Section):
    path: Text
    """A Hugging Face model's name or folder: Qwen3, Qwen2 or Llama."""
    chat_template: Text | None = None
    """A jinja file to use in place of the tokenizer's chat template."""
    template_options: Options = {}
    """Variables for the chat template, such as `enable_thinking: false`."""


class EnvConfig(Section):
    id: Text
    """A registered name, `module:Class` or `path/to/file.py:Class`."""
    options: Options = {}
    """Arguments of the environment's constructor."""
    timeout: PositiveFloat = 60
    """Seconds that one call of the environment may take."""
    runs_in: Literal["loop", "thread", "process"] = "loop"
    """`thread` suits calls that block, and `process` those that compute or may never return."""
    workers: PositiveInt = 16
    """With `runs_in: process`: the most processes, and so the most episodes in play."""
    python: Text | None = None
    """With `runs_in: process`: another Python to run the environment in."""

    @model_validator(mode="after")
    def _only_for_processes(self) -> Self:
        changed = (
            self.python is not None or self.workers != type(self).model_fields["workers"].default
        )
        if changed and self.runs_in != "process":
            raise ValueError("python and workers need runs_in: process")
        return self


class AgentConfig(Section):
    id: Text = "chat"
    """A registered name, `module:Class` or `path/to/file.py:Class`."""
    options: Options = {}
    """Arguments of the agent's constructor."""


class JudgeConfig(Section):
    url: Url
    """An OpenAI-compatible endpoint, whose score of each episode is added to the reward."""
    model: Text
    """The judge's name there."""
    api_key: Text | None = None
    """Best given as `${oc.env:NAME}`."""
    kind: Literal["chat", "reward_model"] = "chat"
    """A chat model that writes a score, or a reward model behind vLLM's `/pooling`."""
    prompt: Text | None = None
    """For `chat`: a template that sees `messages` and `task`, and asks for `Score: X`, 0 to 1."""
    weight: float = 1.0
    """Multiplies the score."""
    timeout: PositiveFloat = 120
    """Seconds for each of up to four attempts."""

    @model_validator(mode="after")
    def _prompt_is_for_chat(self) -> Self:
        if self.prompt is not None and self.kind != "chat":
            raise ValueError("a reward model takes no prompt")
        return self


class TasksConfig(Section):
    train: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    """A file, folder, glob or Hugging Face data set, or a list of them. Else tasks are seeds."""
    eval: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    """The same for evaluation. Without it, evaluation takes the first training tasks."""
    columns: dict[Text, Text] = {}
    """Columns to add from others, such as `{prompt: text, answer: meta.gold}`."""
    drop_duplicates: bool = False
    """Keep only the first of the rows that have the same prompt and answer."""


class RolloutConfig(Section):
    tasks_per_step: PositiveInt = 4
    """Groups in each training step."""
    group_size: PositiveInt = 8
    """Episodes of each task."""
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
    """Above 1, discourages tokens that are in the context or the reply."""
    stop: list[Text] = []
    """Strings that end a reply. The reply's text includes the string."""
    concurrency: PositiveInt = 256
    """Episodes in play at once."""
    max_refills: NonNegativeInt = 3
    """How often a step may draw new tasks in place of groups that failed or were dropped."""
    max_staleness: Literal[0] = 0
    """Updates by which a trained turn may lag. The embedded engine needs 0."""


class EngineConfig(Section):
    kind: Literal["embedded"] = "embedded"
    """`embedded` samples from the trainer's own model."""
    cache_tokens: PositiveInt | None = None
    """Tokens in the KV cache. By default what fits in 1 GiB, and at least one context."""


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


class LossConfig(Section):
    clip_low: Share = 0.2
    """PPO clips the ratio below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """PPO clips the ratio above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """Under a negative advantage, the ratio counts up to this."""
    kl: NonNegativeFloat = 0.0
    """The weight of the k3 divergence from the starting model, which is then kept in memory."""
    entropy: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""


class ParallelConfig(Section):
    fsdp: Literal[1] = 1
    """Ranks that shard the model. The trainer is one process."""
    context: Literal[1] = 1
    """Ranks that share a sequence. The trainer is one process."""


class TrainerConfig(Section):
    lr: NonNegativeFloat = 1e-5
    """AdamW's peak learning rate."""
    warmup: Share = 0.0
    """The share of the steps over which the rate rises to its peak."""
    final_lr_ratio: Share = 1.0
    """After warm-up the rate follows a cosine to this share of its peak. 1 keeps it constant."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's, on matrices only."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is scaled down to this norm."""
    mini_batch_tasks: PositiveInt | None = None
    """Groups in each optimizer step. By default all of the training step's."""
    passes: PositiveInt = 1
    """How often each mini-batch is trained on."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in a forward pass; a longer row goes alone. By default two longest rows, or 1,024."""
    share_prefixes: bool = True
    """Compute a prefix that several rows share once. It changes speed, not the gradient."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of the matmuls, in sampling too. Weights and optimizer state are always fp32."""
    parallel: ParallelConfig = ParallelConfig()


class SftConfig(Section):
    chats: Text | None = None
    """A JSON Lines file of `{"messages": [...]}`. Without one, the environment's teacher plays."""
    skill: Share | None = None
    """How well the teacher plays, from 0 to 1. 1 by default."""
    batch_size: PositiveInt = 16
    """Chats or episodes in each step."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.chats is not None and self.skill is not None:
            raise ValueError("skill is the teacher's, and no teacher plays when chats is set")
        return self


class EvalConfig(Section):
    tasks: NonNegativeInt | None = None
    """The most tasks. By default all of `tasks.eval`, or else 64. With 0, training skips it."""
    samples: PositiveInt = 1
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


class RunConfig(Section):
    dir: Text | None = None
    """The run folder. By default under `runs/`, named after the recipe and any seed but 0."""
    steps: PositiveInt | None = None
    """The run's length. 100 unless `epochs` is set."""
    epochs: PositiveInt | None = None
    """The run's length, in passes over `tasks.train` or `sft.chats`."""
    seed: NonNegativeInt = 0
    """Decides the tasks, their order and all sampling."""
    save_every: PositiveInt = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: PositiveInt = 2
    """Older ones are deleted."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set steps or epochs, not both (run.steps=null unsets steps)")
        return self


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
    sft: SftConfig = SftConfig()
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()

    def storable(self) -> dict[str, Any]:
        """The resolved recipe as plain data, without secrets."""
        return without_secrets(self.model_dump(mode="json"))


_SECRET_KEY = re.compile(
    r"(api[_-]?key|password|authorization|[_-]secret|(^|hf_|api_|auth_|access_)token)$", re.I
)


def without_secrets(options: dict[str, Any]) -> dict[str, Any]:
    def clean(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return without_secrets(value)
        if isinstance(value, list):
            return [clean(key, item) for item in value]
        return "<secret>" if isinstance(value, str) and _SECRET_KEY.search(key) else value

    return {key: clean(str(key), value) for key, value in options.items()}
