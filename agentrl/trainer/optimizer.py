"""AdamW, its schedule, clipping, and their state on disk."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from agentrl.config.training import TrainerConfig


def learning_rate(config: TrainerConfig, step: int, steps: int) -> float:
    """The rate of a step, counted from 1. The cosine reaches its floor just after the run."""
    warmup = math.ceil(round(config.warmup * steps, 9))
    if step <= warmup:
        return config.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup - 1) / (steps - warmup))) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * cosine)


class Optimizer:
    def __init__(self, weights: Mapping[str, torch.nn.Parameter], config: TrainerConfig) -> None:
        self._weights = weights
        self._max_norm = config.max_grad_norm
        matrices = [weight for weight in weights.values() if weight.ndim > 1]
        vectors = [weight for weight in weights.values() if weight.ndim == 1]
        self._adam = torch.optim.AdamW(
            [
                {"params": matrices, "weight_decay": config.weight_decay},
                {"params": vectors, "weight_decay": 0.0},
            ],
            betas=config.betas,
            fused=True,
        )
        # Made now, not at the first step, so that every checkpoint holds the same tensors.
        for weight in weights.values():
            self._adam.state[weight] = {
                "step": torch.zeros(()),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def step(self, lr: float) -> float:
        """Apply the gradient if it is finite, and clear it. Returns its norm before clipping."""
        weights = list(self._weights.values())
        norm = torch.nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None])
        if norm.isfinite():
            if self._max_norm is not None and norm > self._max_norm:
                torch.nn.utils.clip_grads_with_norm_(weights, self._max_norm, norm)
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._adam.step()
        self._adam.zero_grad()
        return float(norm)

    def save(self, folder: Path) -> None:
        """The weights and AdamW's state, as a PyTorch distributed checkpoint."""
        with _one_process():
            save(self._state(), checkpoint_id=folder, no_dist=True)

    def load(self, folder: Path) -> None:
        with _one_process():
            load(self._state(), checkpoint_id=folder, no_dist=True)

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{kind}.{name}": tensor
            for name, weight in self._weights.items()
            for kind, tensor in {"model": weight.detach(), **self._adam.state[weight]}.items()
        }


@contextmanager
def _one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as error:  # a BaseException that wraps each rank's error
            cause, _ = next(iter(error.failures.values()))
            raise OSError(f"checkpoint files: {cause}") from cause
