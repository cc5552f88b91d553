"""Recipe keys for the model and its trainer."""

from typing import Annotated, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from agentrl.config.section import Beta, Count, Options, Section, Share, SmallCount, Text

_MAX_RANKS = 2**16


class ModelConfig(Section):
    path: Text
    """A Hugging Face model's name or folder. docs/models.md lists the families."""
    hub: Literal["huggingface", "modelscope"] = "huggingface"
    """Where a model that is no folder is downloaded from."""
    revision: Text | None = None
    """The branch, tag or commit to download. By default the latest."""
    chat_template: Text | None = None
    """A jinja file to use in place of the tokenizer's chat template."""
    template_options: Options = {}
    """Variables for the chat template, such as `enable_thinking: false`."""


class ParallelConfig(Section):
    fsdp: SmallCount = 1
    """Ranks that shard the model, and train on different rows."""
    replicas: SmallCount = 1
    """Copies of the sharded model, for hybrid sharding: one on each node, for example."""
    context: SmallCount = 1
    """Ranks that share a micro-batch's tokens. They shard the model too."""
    tensor: SmallCount = 1
    """Ranks that split each matmul. It must divide the model's key-value heads."""
    expert: SmallCount = 1
    """Ranks that divide the experts, taken from among `fsdp` x `context` x `tensor`."""

    @property
    def ranks(self) -> int:
        return self.replicas * self.fsdp * self.context * self.tensor

    @model_validator(mode="after")
    def _experts_fit(self) -> Self:
        if self.ranks > _MAX_RANKS:
            raise ValueError(f"a run has at most {_MAX_RANKS:,} ranks")
        if (shards := self.ranks // self.replicas) % self.expert:
            raise ValueError(
                f"expert ({self.expert}) must divide fsdp x context x tensor ({shards})"
            )
        return self


class OffloadConfig(Section):
    parameters: bool = False
    """Keep weights, gradients and AdamW on the host, and fetch each layer when it is needed."""
    optimizer: bool = False
    """Keep AdamW's state on the host, and fetch it a tensor at a time."""
    reference: bool = False
    """Keep the KL reference and any teacher on the host, except while they score."""


class KernelsConfig(Section):
    attention: bool = True
    """Fused variable-length attention, on Ascend and CUDA. Off, plain SDPA runs."""
    cudnn: bool = True
    """cuDNN's attention for long rows that share little, on an H100 or a later GPU."""
    rms_norm: bool = True
    """Fused RMSNorm."""
    rope: bool = True
    """The fused rotary embedding, on Ascend and CUDA."""
    swiglu: bool = True
    """Fused SwiGLU, on Ascend and CUDA."""
    experts: bool = True
    """One grouped matmul for all experts, on Ascend and in bf16 on CUDA. Off, a loop runs."""
    logprobs: bool = True
    """Log-probs and entropies from the logits in one pass, on CUDA."""
    adamw: bool = True
    """Fused AdamW."""
    pinned_memory: bool = True
    """Offload and park through pinned memory, with which a device copies several times as fast."""
    delta_rule: bool = True
    """flash-linear-attention's kernel for Qwen3.5, in bf16 on a device, where it is installed."""


Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class LoraConfig(Section):
    rank: SmallCount
    """Train adapters of this rank, and leave the model as it is."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by alpha / rank. Twice the rank by default."""
    targets: Annotated[list[Projection], Field(min_length=1)] = list(get_args(Projection))
    """The projections to adapt. Experts are never adapted."""

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank

    @model_validator(mode="after")
    def _keys_with_values(self) -> Self:
        if ("k_proj" in self.targets) != ("v_proj" in self.targets):
            raise ValueError("targets needs both k_proj and v_proj, or neither")
        return self


class TrainerConfig(Section):
    lr: NonNegativeFloat = 1e-5
    """AdamW's peak learning rate."""
    warmup: Share = 0.0
    """The share of the steps over which the rate rises to its peak."""
    final_lr_ratio: Share = 1.0
    """After warm-up the rate follows a cosine to this share of its peak. 1 keeps it constant."""
    schedule_steps: PositiveInt | None = None
    """The steps that warm-up and the cosine span. By default the length that the run began with."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's, on matrices only."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is scaled down to this norm."""
    mini_batch_tasks: PositiveInt | None = None
    """Groups in each optimizer step. By default all of the training step's."""
    passes: SmallCount = 1
    """How often each mini-batch is trained on."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in a forward pass, unless a row is longer. By default what fits the device's free
    memory, up to 16,384 for each rank that shares the pass, or two longest rows if that is more. On
    a CPU, 2,048 or two longest rows."""
    share_prefixes: bool = True
    """Compute a prefix that several rows share once. It changes speed, not the gradient."""
    replay_routing: bool = True
    """In a mixture of experts, send each token through the experts that the engine chose for it."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    precision: Literal["fp32", "bf16"] | None = None
    """Of the matmuls, in sampling too; weights stay fp32. By default bf16, but fp32 on a CPU."""
    compile: bool = False
    """Compile each layer with `torch.compile`."""
    critic_lr: NonNegativeFloat | None = None
    """The peak rate of the critic, where the estimator needs one. By default `lr`."""
    lora: LoraConfig | None = None
    parallel: ParallelConfig = ParallelConfig()
    offload: OffloadConfig = OffloadConfig()
    kernels: KernelsConfig = KernelsConfig()

    @property
    def has_schedule(self) -> bool:
        return self.warmup > 0 or self.final_lr_ratio < 1

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP runs. It also does the offloading of parameters, even on one rank."""
        return self.parallel.ranks > 1 or self.offload.parameters

    def uses_bf16(self, device: str) -> bool:
        return device != "cpu" if self.precision is None else self.precision == "bf16"


class SftConfig(Section):
    chats: Text | None = None
    """A file, folder, glob or data set of chats. Without one, the environment's teacher plays."""
    columns: dict[Text, Text] = {}
    """Fields of a chat that have other names, as in `{prompt: query, completion: meta.gold}`."""
    skip_unusable: bool = False
    """Leave out and count the chats that are malformed or too long, rather than refuse them."""
    ignore: list[Text] = []
    """Fields of the chats and their messages to pass over, where they would be refused."""
    skill: Share | None = None
    """How well the teacher plays, from 0 to 1. 1 by default."""
    batch_size: Count = 16
    """Chats or episodes in each step."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.chats is not None and self.skill is not None:
            raise ValueError("skill is the teacher's, and no teacher plays when chats is set")
        if self.chats is None and (self.ignore or self.columns or self.skip_unusable):
            raise ValueError("columns, ignore and skip_unusable need chats")
        return self
