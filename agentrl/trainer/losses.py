"""Losses, per token."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from agentrl.config.loss import BUILT_IN_CLIPS, LossConfig
from agentrl.errors import InputError
from agentrl.plugins import check_option_names, load_plugin
from agentrl.tracebacks import raised
from agentrl.trainer.tokens import Tokens, bounded_exp


@dataclass(frozen=True)
class Loss:
    values: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Each is reported as its mean over the trained tokens."""


def likelihood_loss(tokens: Tokens) -> Loss:
    return Loss(-tokens.logprobs)


def ppo(tokens: Tokens, low: float, high: float, dual_clip: float | None) -> Loss:
    return _clipped(tokens.ratio, tokens.advantages, low, high, dual_clip)


def gspo(tokens: Tokens, low: float, high: float) -> Loss:
    log_ratio = tokens.sequence_log_ratio
    assert log_ratio is not None
    own_gradient = tokens.logprobs - tokens.logprobs.detach()
    ratio = bounded_exp(log_ratio + own_gradient)
    return _clipped(ratio, tokens.advantages, low, high, dual_clip=None)


def cispo(tokens: Tokens, low: float, high: float) -> Loss:
    ratio = tokens.ratio.detach()
    weight = ratio.clamp(1 - low, 1 + high)
    metrics = {"ratio": ratio, "clip_fraction": (weight != ratio).float()}
    return Loss(-weight * tokens.advantages * tokens.logprobs, metrics)


def divergence(log_ratio: Tensor, form: str) -> Tensor:
    """An estimate of the KL divergence, from the policy's log-probs minus the reference's."""
    if form == "k3":
        return (bounded_exp(-log_ratio) + log_ratio - 1).clamp(-10, 10)
    return log_ratio if form == "k1" else log_ratio.square() / 2


class PolicyLoss:
    """The policy's term with the engine correction, the divergence and the entropy bonus."""

    def __init__(self, config: LossConfig) -> None:
        self._config = config
        self._policy = _users(config) if config.is_users_own else _built_in(config)

    def __call__(self, tokens: Tokens) -> Loss:
        config, policy = self._config, self._policy(tokens)
        values, metrics = policy.values, dict(policy.metrics)
        if config.engine_correction in ("cap", "band") and tokens.engine_log_ratio is not None:
            weight = bounded_exp(tokens.engine_log_ratio)
            if config.engine_correction == "band":
                weight = weight * ((weight >= config.engine_low) & (weight <= config.engine_high))
            metrics["engine_weight"] = weight.clamp(max=config.engine_high)
            values = values * metrics["engine_weight"]
        if tokens.reference_logprobs is not None:
            log_ratio = tokens.whole_logprobs - tokens.reference_logprobs
            metrics["kl"] = divergence(log_ratio, config.kl_form)
            values = values + config.kl * metrics["kl"]
        if config.entropy:
            values = values - config.entropy * tokens.entropy
        return Loss(values, metrics)


def _built_in(config: LossConfig) -> Callable[[Tokens], Loss]:
    low, high = BUILT_IN_CLIPS[config.policy]
    low = low if config.clip_low is None else config.clip_low
    high = high if config.clip_high is None else config.clip_high
    if config.policy == "ppo":
        return partial(ppo, low=low, high=high, dual_clip=config.dual_clip)
    return partial(gspo if config.policy == "gspo" else cispo, low=low, high=high)


def _users(config: LossConfig) -> Callable[[Tokens], Loss]:
    name = config.policy
    function = load_plugin("loss.policy", name, "agentrl.losses", BUILT_IN_CLIPS)
    if not callable(function):
        raise InputError(f"loss.policy: {name} is not a function.")
    check_option_names("loss.options", name, function, config.options, skip=1)

    def checked(tokens: Tokens) -> Loss:
        try:
            values = function(tokens, **config.options)
        except (Exception, SystemExit) as error:
            raise InputError(f"The loss {name} {raised(error)}") from error
        if not isinstance(values, Tensor) or values.shape != tokens.logprobs.shape:
            raise InputError(f"The loss {name} must return a tensor with a loss for each token.")
        if tokens.logprobs.requires_grad and not values.requires_grad:
            raise InputError(f"The loss {name} has no gradient. Use tokens.logprobs or .ratio.")
        return Loss(values, {"ratio": tokens.ratio})

    # Once on made-up tokens, so that a mistake shows before any episode is played.
    zeros, numbers = torch.zeros(3), torch.zeros(3, dtype=torch.int64)
    with torch.enable_grad():
        logprobs, entropy = torch.zeros(2, 3, requires_grad=True)
        tokens = Tokens(
            ids=numbers,
            logprobs=logprobs,
            entropy=entropy,
            advantages=zeros,
            old_logprobs=zeros,
            whole_logprobs=logprobs,
            turns=numbers,
            episodes=numbers,
            weights=zeros,
            reference_logprobs=zeros if config.kl and config.kl_in == "loss" else None,
            engine_log_ratio=zeros,
            columns=defaultdict(lambda: zeros),
            sequence=config.sequence,
        )
        checked(tokens)
    return checked


def _clipped(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float | None
) -> Loss:
    unclipped = -ratio * advantages
    clipped = -ratio.clamp(1 - low, 1 + high) * advantages
    values = torch.where(clipped > unclipped, clipped, unclipped)
    if dual_clip is not None:
        values = torch.where(advantages < 0, values.minimum(-dual_clip * advantages), values)
    return Loss(values, {"ratio": ratio, "clip_fraction": (values != unclipped).float()})
