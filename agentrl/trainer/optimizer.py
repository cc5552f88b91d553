"""AdamW on each rank's shards, its schedule, and clipping."""

import math
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from agentrl.config.training import TrainerConfig
from agentrl.model.decoder import Decoder
from agentrl.model.kernels.adamw import AdamwStep, adamw
from agentrl.model.parallel import local
from agentrl.trainer.moments import Moments


def schedule(config: TrainerConfig, step: int, steps: int) -> float:
    """A step's share of the peak rate. Steps count from 1, and the floor comes after the last."""
    steps = config.schedule_steps or steps
    warmup = math.ceil(round(config.warmup * steps, 9))
    if step <= warmup:
        return step / warmup
    if step > steps:
        return config.final_lr_ratio
    cosine = (1 + math.cos(math.pi * (step - warmup - 1) / (steps - warmup))) / 2
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * cosine


class Optimizer:
    def __init__(self, model: Decoder, config: TrainerConfig) -> None:
        self._weights = {name: w for name, w in model.weights().items() if w.requires_grad}
        self._config, self._device, self._ranks = config, model.device, model.mesh.degrees.ranks
        self._moments = Moments(self._weights, model.build, config.offload.optimizer)
        self._steps, self._is_fused = torch.zeros(()), model.build.kernels.adamw
        self.has_moved = False
        """Set before a weight changes, and cleared by whoever wants to know."""

    def step(self, lr: float) -> float:
        """Apply the gradient if it is finite, and clear it. Returns its norm before clipping."""
        norm, limit = self._gradient_norm(), self._config.max_grad_norm
        if math.isfinite(norm):
            self.has_moved = True
            if limit is not None and norm > limit:
                torch._foreach_mul_(list(map(local, self._gradients())), limit / (norm + 1e-6))
            config = self._config
            step = AdamwStep(int(self._steps.item()), lr, config.betas, config.weight_decay)
            self._moments.update(partial(self._apply, step))
            self._steps += 1
        self.clear()
        return norm

    def clear(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def state(self) -> dict[str, Tensor]:
        """All that training changes. Filling these tensors restores it."""
        state = {"steps": self._steps}
        for name, weight in self._weights.items():
            first, second = self._moments.by_name[name]
            tensors = {"model": weight.detach(), "exp_avg": first, "exp_avg_sq": second}
            state |= {f"{kind}.{name}": tensor for kind, tensor in tensors.items()}
        return state

    def _apply(self, step: AdamwStep, moments: dict[str, list[Tensor]]) -> None:
        tensors = [
            (local(weight), local(weight.grad), first, second)
            for name, (first, second) in moments.items()
            if (weight := self._weights[name]).grad is not None and first.numel()
        ]
        adamw(tensors, step, self._is_fused)

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._weights.values() if weight.grad is not None]

    def _gradient_norm(self) -> float:
        """The same on every rank, so that all of them skip an update or none does."""
        gradients = self._gradients()
        # Row by row, since on a CPU one long fp32 sum comes out too low.
        norms = torch.stack(
            [local(gradient).norm(dim=-1).norm() for gradient in gradients]
        ).tolist()
        square = sum(n * n / self._copies(g) for n, g in zip(norms, gradients, strict=True))
        if self._ranks == 1:
            return math.sqrt(square)
        total = torch.tensor(square, dtype=torch.float32, device=self._device)
        dist.all_reduce(total)
        return math.sqrt(total.item())

    def _copies(self, tensor: Tensor) -> int:
        """How many ranks hold each of its numbers."""
        if not isinstance(tensor, DTensor):
            return 1
        axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return self._ranks // math.prod(size for size, place in axes if not place.is_replicate())
