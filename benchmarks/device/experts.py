"""Three random layers of Qwen3-30B-A3B in bf16: the grouped matmul against the loop, and how often
the embedded engine and the trainer choose different experts."""

from statistics import median
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentrl.config.loss import LossConfig
from agentrl.config.training import KernelsConfig, ModelConfig, TrainerConfig
from agentrl.engines.batcher import Generation
from agentrl.engines.protocol import Request, Sampling
from agentrl.engines.routing_batcher import RoutingBatcher
from agentrl.episode import Group, VersionSpan, played_turns
from agentrl.model.kernels.experts import ExpertKernels
from agentrl.model.kernels.selection import kernels_for
from agentrl.trainer.rank import Rank, RankSetup
from benchmarks.device.bench import FULL, REPEATS, Bench, Figures
from benchmarks.machine import seconds_of
from benchmarks.made_up_episodes import made_up_groups
from benchmarks.model_shapes import config_of

_FULL = {"num_hidden_layers": 3, "vocab_size": 8192}  # so that the layers take the time
_SMALL = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32}


def measure(bench: Bench) -> Figures:
    shape, config = bench.size.episodes, TrainerConfig(precision="bf16", lr=0)
    model = ModelConfig(path=_write_model(bench))
    rank = Rank(RankSetup(model, config, LossConfig(), shape.tokens, bench.kind))
    stacks = rank.model.family.parts(rank.model.module).experts
    kind = "cuda" if bench.kind == "cpu" else bench.kind  # a CPU has that operator too
    ways = {"loop": ExpertKernels(), "grouped": kernels_for(kind, True, KernelsConfig()).experts}
    made_up, sampled = made_up_groups(shape, rank.model.config.vocab_size), _sampled(rank, bench)
    logprobs, gradients = [], []
    for name, kernels in ways.items():
        for stack in stacks:
            stack.kernels = kernels
        tokens = rank.update(made_up, 1).counters.forward_tokens
        times = [seconds_of(lambda: rank.update(made_up, 1), bench.device) for _ in range(REPEATS)]
        yield name, {"seconds": round(median(times), 3), "tokens": tokens}
        logprobs.append(rank.logprobs_of(made_up[0][0].turns[-1].context_ids))
        gradients.append(_gradients(rank, sampled))  # with replay, both use the same experts
    yield "logprob_difference", (apart := float(np.abs(np.diff(logprobs, axis=0)).mean()))
    errors = [(ours - loops).norm() / loops.norm() for loops, ours in zip(*gradients, strict=True)]
    yield "worst_gradient_error", (error := float(torch.stack(errors).max()))

    metrics = rank.update(sampled, 1).metrics()
    yield "routing_differed", metrics["trainer/routing_differed"]
    yield "with_replay", {name: metrics[name] for name in ("logprob_gap", "logprob_gap_max")}
    assert metrics["trainer/routing_replayed"] == 1
    for turn in played_turns(sampled):
        turn.routing = None
    metrics = rank.update(sampled, 1).metrics()
    yield "without_replay", {name: metrics[name] for name in ("logprob_gap", "logprob_gap_max")}
    assert apart < 0.05 and error < 0.05, "The grouped matmul and the loop disagree."


def _write_model(bench: Bench) -> str:
    changes = _FULL if bench.size == FULL else bench.size.changes | _SMALL
    folder, config = bench.scratch / "experts-model", config_of("Qwen3-30B-A3B", **changes)
    with bench.device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(bench.tiny_model()).save_pretrained(folder)
    return str(folder)


def _sampled(rank: Rank, bench: Bench) -> list[Group]:
    """Episodes of one turn, in which nearly all tokens were decoded one at a time."""
    shape = bench.size.episodes._replace(turns=1, prompt=4)
    groups = made_up_groups(shape, rank.model.config.vocab_size)
    turns = played_turns(groups)
    batcher = RoutingBatcher(rank.model, str, len(turns) * shape.tokens)
    generations = [
        Generation(Request(turn.added_ids, shape.reply, seed, Sampling(), wants_routing=True))
        for seed, turn in enumerate(turns)
    ]
    batcher.waiting.extend(generations)
    while batcher.waiting or batcher.running:
        batcher.step()
    for turn, generation in zip(turns, generations, strict=True):
        turn.sampled_ids, turn.logprobs = generation.sampled, generation.logprobs
        turn.versions, turn.routing = [VersionSpan(shape.reply, 0)], generation.routing
    return groups


def _gradients(rank: Rank, groups: list[Group]) -> list[torch.Tensor]:
    """Of the first layer, which has every other one's error in it."""
    optimizer = rank.trainer.optimizer
    with patch.object(optimizer, "step", lambda lr: 0.0):
        rank.update(groups, 1)
    first = [w.grad for name, w in rank.model.weights().items() if name.startswith("layers.0.")]
    copies = [gradient.clone() for gradient in first if gradient is not None]
    optimizer.clear()
    return copies
