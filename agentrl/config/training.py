"""Recipe keys for the model, its loss and its trainer."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from agentrl.config.section import Beta, Options, Section, Share, Text


class ModelConfig(Section):
    path: Text
    """A Hugging Face model's name or folder: Qwen3, Qwen2 or Llama."""
    chat_template: Text | None = None
    """A jinja file to use in place of the tokenizer's chat template."""
    template_options: Options = {}
    """Variables for the chat template, such as `enable_thinking: false`."""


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
