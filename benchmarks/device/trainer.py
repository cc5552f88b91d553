"""An update in bf16 with the default micro-batch, with prefixes shared and not."""

from statistics import median

import torch

from agentrl.config.loss import LossConfig
from agentrl.config.training import ModelConfig, TrainerConfig
from agentrl.trainer.rank import Rank, RankSetup
from benchmarks.device.bench import REPEATS, Bench, Figures
from benchmarks.machine import matmul_rate
from benchmarks.trainer_speed import time_updates


def measure(bench: Bench) -> Figures:
    rate, shape = matmul_rate(bench.device, torch.bfloat16), bench.size.episodes
    yield "matmul_tflops", round(rate / 1e12, 2)
    model, config = ModelConfig(path=bench.large_model()), TrainerConfig(precision="bf16")
    rank = Rank(RankSetup(model, config, LossConfig(), shape.tokens, bench.kind))
    for share, (times, counted) in time_updates(rank, config, shape, REPEATS).items():
        speed = bench.speed(median(times), counted.forward_tokens, counted.operations, rate)
        yield f"sharing_{'on' if share else 'off'}", speed | {"passes": counted.micro_batches}
