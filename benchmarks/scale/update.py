"""Estimated: an update's passes, on the trainer's own plan of micro-batches for made-up rows."""

import random
from collections import Counter
from typing import NamedTuple

import numpy as np

from agentrl.config.schema import Recipe
from agentrl.model.building import Build, skeleton
from agentrl.model.families import family_of
from agentrl.preflight.memory_estimate import TrainerEstimate
from agentrl.trainer.balancing import in_rounds
from agentrl.trainer.operations import Operations
from agentrl.trainer.packing import expand, plan_trees
from agentrl.trainer.rows import Targets
from agentrl.trainer.token_ids import TokenIds
from benchmarks.model_shapes import config_of
from benchmarks.scale.rates import DEVICE_BYTES, FEEDBACK, PROMPT, Rates, draw_replies


class UpdateTime(NamedTuple):
    seconds: dict[str, float]
    """By cause. `training` is the operations that MFU counts, shared evenly among the ranks."""
    passes: float
    """Of a rank, forward and backward. One that only scores counts as a third."""
    optimizer_steps: int


def time_update(recipe: Recipe, rates: Rates) -> UpdateTime:
    trainer, family = recipe.trainer, family_of(config_of(recipe.model.path))
    config, ranks, dividing = family.config, trainer.parallel.ranks, trainer.parallel.expert
    operations = Operations.of(family, skeleton(family, Build(2)))
    context = recipe.rollout.max_context or config.max_position_embeddings
    fit = TrainerEstimate.of(recipe, family, "npu", context, False, DEVICE_BYTES)
    # Seconds for a byte of each parameter to reach a rank, and for a token to reach its experts.
    experts = fit.parameters.experts * config.num_hidden_layers
    gather = (fit.parameters.total - experts) * (1 - 1 / ranks) / rates.among(ranks)
    gather += experts * (1 / dividing - 1 / ranks) / rates.among(ranks, stride=dividing)
    routed = experts and config.num_hidden_layers * config.num_experts_per_tok * config.hidden_size
    exchange = 2 * 2 * routed * (1 - 1 / dividing) / rates.among(dividing)

    seconds, passes, again = Counter[str](), 0.0, trainer.activation_checkpointing
    batches = _mini_batches(recipe)
    for number, rows in enumerate(batches):
        # The old log-probs of all but the first, and the reference's.
        scorings, trainings = (number > 0) + bool(recipe.loss.kl), trainer.passes
        trees = plan_trees(rows, fit.micro_batch_tokens, trainer.share_prefixes)
        even = sum(operations.in_pass(expand(t), False) for t in trees) / ranks / rates.matmul
        forwards = scorings + 3 * trainings
        spent = {"training": forwards * even, "recomputing": again * trainings * even}
        spent["uneven ranks"] = -sum(spent.values())
        seconds.update(spent)
        trees = in_rounds(trees, ranks, config.hidden_size)
        for start in range(0, len(trees), ranks):
            together = list(map(expand, trees[start : start + ranks]))
            slowest = max(operations.in_pass(each, False) for each in together) / rates.matmul
            tokens = max(len(each.tokens) for each in together)
            # FSDP works beside the matmuls: it gathers in bf16 both ways, and sums in fp32.
            ahead, back = max(0, 2 * gather - slowest), max(0, 6 * gather - (2 + again) * slowest)
            exchanges = (scorings + (2 + again) * trainings) * tokens * exchange
            links = (scorings + trainings) * ahead + trainings * back + exchanges
            seconds.update({"uneven ranks": (forwards + again * trainings) * slowest})
            seconds.update({"collectives": links})
            passes += trainings + scorings / 3
    return UpdateTime(dict(seconds), passes, len(batches) * trainer.passes)


def _mini_batches(recipe: Recipe) -> list[list[Targets]]:
    limits, rng = recipe.rollout, random.Random(recipe.run.seed)

    def row(group: int, member: int) -> Targets:
        ids, targets = [group] * PROMPT, list[int]()
        for reply in draw_replies(rng, limits):
            ids += [member] * (FEEDBACK if targets else 0)
            targets += range(len(ids), len(ids) + reply)
            ids += [member] * reply
        return Targets(TokenIds().continued(0, ids), np.array(targets))

    groups = range(limits.tasks_per_step)
    size = recipe.trainer.mini_batch_tasks or len(groups)
    return [
        [row(group, n) for group in groups[start : start + size] for n in range(limits.group_size)]
        for start in groups[::size]
    ]
