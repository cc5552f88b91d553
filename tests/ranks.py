"""Real gloo ranks that last for a test module, and what runs on them."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from agentrl.config.loss import LossConfig
from agentrl.config.training import ModelConfig, TrainerConfig
from agentrl.engines.protocol import Sampling
from agentrl.episode import played
from agentrl.model.hf import export
from agentrl.model.hf.weights import save_tensors
from agentrl.model.parallel import local, local_region, whole
from agentrl.trainer import balancing
from agentrl.trainer.rank import Rank, RankSetup, join_ranks
from agentrl.trainer.rows import row_of, turns_by_row

CPU = torch.device("cpu")


@contextmanager
def gloo_ranks(count, folder):
    """Yields a function that runs a function on every rank, and returns all their results."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["agentrl.trainer.rank"])  # so that torch is imported only once
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, forks)) for _ in range(count)]

        def on_all(function, *arguments):
            pending = [pool.submit(function, *arguments) for pool in pools]
            return [each.result(timeout=240) for each in pending]

        joining = [pool.submit(_join, folder, rank, count) for rank, pool in enumerate(pools)]
        for process_id in [each.result() for each in joining]:
            stack.callback(os.kill, process_id, 9)  # after a failure, one may be in a collective
        yield on_all


def _join(folder, rank, count):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    join_ranks(dist.FileStore(str(folder / "store"), count), rank, count, CPU)
    return os.getpid()


def make_rank(folder, trainer, loss, moved=True, **setup):
    model, trainer = ModelConfig(path=str(folder)), TrainerConfig(**trainer)
    rank = Rank(RankSetup(model, trainer, loss, 256, **{"sampling": Sampling(0.8)} | setup))
    for name, weight in rank.model.weights().items():
        if "lora_b" in name or name in (
            "norm.weight",
            "model.norm.weight",
        ):  # so that the policy is not the reference
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
            if moved and weight.requires_grad:
                local(weight).add_(0.1 * noise[local_region(weight)].to(weight.device))
    return rank


def train(folder, trainer, loss, groups, setup=None):
    """Each optimizer step's raw gradients, and the metrics. Steps are SGD, which hides no scale."""
    rank, steps = make_rank(folder, trainer, loss, **setup or {}), []

    def recording(optimizer):
        real = optimizer.step

        def step(lr):
            weights = optimizer._weights
            gradients = {n: whole(w.grad, CPU, torch.float32).clone() for n, w in weights.items()}
            stored_as = rank.model.names.stored_as
            steps.append(dict(item for n, g in gradients.items() for item in stored_as(n, g)))
            for weight in weights.values():
                local(weight).sub_(0.02 * local(weight.grad))
            return real(0.0)

        optimizer.step = step

    recording(rank.trainer.optimizer)
    if rank._critic:
        recording(rank._critic.optimizer)
    metrics = rank.update(groups, 1.0).metrics()
    scored = ["policy", "reference"] if loss and loss.kl_in == "reward" else []
    scored += [model.path for model in (setup or {}).get("scoring_models", ())]
    rows = [row_of(*row) for episode in played(groups) for row in turns_by_row(episode)]
    found = [np.concatenate(rank.score(name, rows, 0.8)[0], axis=1) for name in scored]
    found += [rank.values(groups)] if rank._critic else []
    rank.close()
    return [{name: g.numpy() for name, g in step.items()} for step in steps], metrics, found


def micro_batches_with_free_memory(folder, trainer, groups, free_by_rank):
    """How many an update takes, where the ranks' devices have so many bytes free."""
    rank = make_rank(folder, trainer, LossConfig())
    with patch.object(balancing, "free_bytes", lambda _: free_by_rank[dist.get_rank()]):
        return rank.update(groups, 1.0).counters.micro_batches


def train_and_save(folder, trainer, loss, groups, start, end):
    """A real AdamW step between two checkpoints. Returns the report, and the weights afterwards."""
    rank = make_rank(folder, trainer, loss)
    if start is not None:
        rank.load(start)
    rank.park()
    report = rank.update(groups, 1.0)
    rank.park()
    saving = rank.start_saving(end)
    weights = {name: t.clone().numpy() for name, t in rank.model.whole_tensors(torch.float32)}
    rank.update(groups, 1.0)  # beside the write, which must not see it
    rank.park()
    saving.result()
    return report, weights


def save_and_export(folder, trainer, target, full_on=None):
    """Returns the export's files that this rank wrote, or the errors if one rank cannot write."""
    rank, written = make_rank(folder, trainer, None), []

    def save_noting(tensors, path):
        written.append(path.name)
        save_tensors(tensors, path if dist.get_rank() != full_on else path / "nowhere")

    with patch.object(export, "save_tensors", save_noting):
        if full_on is None:
            rank.save(target / "state")
            rank.export(target, torch.bfloat16, 8000)
            return written
        (target / "state").mkdir(exist_ok=True)
        if dist.get_rank() == full_on:
            (target / f"state/__{full_on}_0.distcp").symlink_to("/dev/full")
        with pytest.raises(OSError) as exporting:
            rank.export(target, torch.bfloat16, 8000)
        return str(rank.start_saving(target / "state").exception()), str(exporting.value)
