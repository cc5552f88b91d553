"""Losses, per token. Only trained tokens get here, so nothing needs a mask."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from agentrl.config.training import LossConfig

_MAX_EXPONENT = 20.0


@dataclass(frozen=True)
class Tokens:
    logprobs: Tensor
    entropy: Tensor
    advantages: Tensor
    old_logprobs: Tensor
    """The trainer's own, from before the training step's first update."""
    reference_logprobs: Tensor | None


@dataclass(frozen=True)
class Loss:
    values: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Each is reported as its mean over the trained tokens."""


def likelihood_loss(tokens: Tokens) -> Loss:
    return Loss(-tokens.logprobs)


def policy_loss(tokens: Tokens, config: LossConfig) -> Loss:
    """PPO's clipped objective, with the divergence from the reference and the entropy bonus."""
    advantages = tokens.advantages
    ratio = _bounded_exp(tokens.logprobs - tokens.old_logprobs)
    unclipped = -ratio * advantages
    clipped = -ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantages
    values = torch.where(clipped > unclipped, clipped, unclipped)
    if config.dual_clip is not None:
        values = torch.where(advantages < 0, values.minimum(-config.dual_clip * advantages), values)
    metrics = {"ratio": ratio, "clip_fraction": (values != unclipped).float()}
    if tokens.reference_logprobs is not None:
        difference = tokens.logprobs - tokens.reference_logprobs
        metrics["kl"] = (_bounded_exp(-difference) + difference - 1).clamp(-10, 10)
        values = values + config.kl * metrics["kl"]
    if config.entropy:
        values = values - config.entropy * tokens.entropy
    return Loss(values, metrics)


def _bounded_exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp()
