"""The peak of `wordle/qwen3-1.7b`'s update on one device, beside what `--dry-run` says of it."""

import torch

from agentrl.config.loading import load_recipe
from agentrl.model.families import family_of
from agentrl.preflight.memory_estimate import TrainerEstimate
from agentrl.trainer.memory import RESERVE
from agentrl.trainer.rank import Rank, RankSetup
from benchmarks.device.bench import Bench, Figures
from benchmarks.machine import peak_bytes
from benchmarks.made_up_episodes import full_micro_batches


def measure(bench: Bench) -> Figures:
    config, context, capacity = bench.size.config, bench.size.context, None
    changes = {"model.path": bench.large_model(), "trainer.parallel.fsdp": 1}
    recipe = load_recipe("wordle/qwen3-1.7b", changes | {"trainer.mini_batch_tasks": None})
    module = torch.get_device_module(bench.kind)
    if bench.kind != "cpu":
        capacity = module.get_device_properties(bench.device).total_memory
        module.reset_peak_memory_stats(bench.device)
    estimate = TrainerEstimate.of(recipe, family_of(config), bench.kind, context, False, capacity)
    yield "micro_batch_tokens", estimate.micro_batch_tokens
    yield "estimate_gib", round((estimated := sum(estimate.parts.values())) / 2**30, 2)

    rank = Rank(RankSetup(recipe.model, recipe.trainer, recipe.loss, context, bench.kind))
    groups = full_micro_batches(2, estimate.micro_batch_tokens, context, config.vocab_size)
    assert rank.update(groups, 1.0).counters.updates, "The gradient was not finite."
    peak = peak_bytes(bench.device)
    if bench.kind == "cpu":  # Python and its libraries count too
        yield "resident_gib", round(peak / 2**30, 2)
        return
    yield "peak_gib", round(peak / 2**30, 2)
    yield "reserved_gib", round(module.max_memory_reserved(bench.device) / 2**30, 2)
    yield "estimate_over_peak", round(estimated / peak, 3)
    assert peak <= estimated + RESERVE * (capacity or 0), "It took more than estimate and reserve."
