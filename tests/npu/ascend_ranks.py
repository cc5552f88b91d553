"""What a test sends to Ray's ranks, so that they use Ascend's operators and keep gradients."""

import host_operators
import torch

from agentrl.model.parallel import whole
from agentrl.trainer.optimizer import Optimizer


class Gradients:
    """Within it, each optimizer step in this process leaves its whole gradient in `steps`."""

    def __enter__(self):
        self.steps, self._real = [], Optimizer.step

        def step(optimizer, lr):
            weights, cpu = optimizer._weights.items(), torch.device("cpu")
            self.steps.append({n: whole(w.grad, cpu, torch.float32).clone() for n, w in weights})
            return self._real(optimizer, lr)

        Optimizer.step = step
        return self

    def __exit__(self, *_):
        Optimizer.step = self._real


_on_this_rank = Gradients()


def prepare(member):
    host_operators.use_in_ranks()
    _on_this_rank.__enter__()


def results(rank):
    return _on_this_rank.steps, dict(host_operators.calls)
