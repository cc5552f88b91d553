"""Estimated: the step that a recipe's counts imply at given rates, and its ideal."""

import math
import random
from statistics import fmean
from typing import NamedTuple

from agentrl.config.placement import place
from agentrl.config.schema import Recipe
from benchmarks.scale.experts import PassCounts
from benchmarks.scale.offload import Copies, OffloadCounts
from benchmarks.scale.rates import FEEDBACK, NODE_DEVICES, PROMPT, Rates, draw_replies
from benchmarks.scale.sampling import SamplingCounts, count_sampling
from benchmarks.scale.saving import SavingCounts
from benchmarks.scale.servers import ServerCosts, TimedEngine
from benchmarks.scale.sync import SyncCounts
from benchmarks.scale.update import UpdateTime

USABLE = 0.5
"""Of the groups, where a recipe drops flat ones."""


class Counts(NamedTuple):
    sync: SyncCounts
    offload: OffloadCounts
    saving: SavingCounts
    experts: PassCounts


class Ideal(NamedTuple):
    """The step if the devices did only the model's own work, spread evenly, at the same rates."""

    tail: float
    """The passes of the longest episode, which no server can take at once."""
    decoding: float
    """What the tokens of the groups that a step needs add to those passes."""
    training: float
    staleness: int

    @property
    def seconds(self) -> float:
        in_turn = self.tail + self.decoding + self.training
        return max(in_turn / (1 + self.staleness), self.decoding, self.training)


class Step(NamedTuple):
    terms: dict[str, float]
    """The trainer's seconds, by cause."""
    sampling: SamplingCounts

    @property
    def seconds(self) -> float:
        return sum(self.terms.values())


def ideal_of(recipe: Recipe, costs: ServerCosts, update: UpdateTime) -> Ideal:
    limits, rng = recipe.rollout, random.Random(recipe.run.seed)
    groups = round(limits.tasks_per_step / _usable(recipe))

    def work(replies: list[int]) -> float:
        prefilled = PROMPT / limits.group_size + FEEDBACK * (len(replies) - 1)
        contexts = (PROMPT + sum(replies[:turn]) + FEEDBACK * turn for turn in range(len(replies)))
        return prefilled * costs.per_token + sum(map(costs.of_tokens, contexts, replies))

    steps = [
        [draw_replies(rng, limits) for _ in range(groups * limits.group_size)] for _ in range(10)
    ]
    return Ideal(
        costs.per_pass * fmean(max(map(sum, step)) for step in steps),
        fmean(sum(map(work, step)) for step in steps) / len(place(recipe, "npu").servers),
        update.seconds["training"],
        limits.max_staleness,
    )


def estimate(
    recipe: Recipe,
    counts: Counts,
    costs: ServerCosts,
    update: UpdateTime,
    rates: Rates,
    steps: int,
    serial: bool = False,
) -> Step:
    """With `serial`, no refill starts ahead of need."""
    ranks, saving = recipe.trainer.parallel.ranks, counts.saving
    disk = rates.disk / min(ranks, NODE_DEVICES)  # a rank's share
    launching = counts.experts.operators * rates.operator + counts.experts.waits * rates.wait
    saved = saving.copied / rates.pageable + saving.written_waiting / disk
    terms = update.seconds | {
        "experts' launches": update.passes * launching,
        "offload": update.optimizer_steps * _copying(counts.offload.optimizer, rates),
        "parking": _copying(counts.offload.parking, rates),
        "saving": saved / recipe.run.save_every,
    }
    syncing = _syncing(recipe, counts.sync, rates)
    engine = TimedEngine(recipe, costs, syncing)
    if serial:
        engine.capacity = None
    one_request = recipe.model_copy(
        update={"rollout": recipe.rollout.model_copy(update={"max_turns": 1})}
    )
    sampling = count_sampling(one_request, _usable(recipe), sum(terms.values()), steps, engine)
    terms = {"sampling": sampling.waited, **terms, "syncing": syncing}
    # A save waits for the one before it.
    writing = saving.written_in_background / disk / recipe.run.save_every
    terms["saving"] += max(0, writing - sum(terms.values()))
    return Step(terms, sampling)


def _usable(recipe: Recipe) -> float:
    return USABLE if recipe.advantage.drop_flat_groups else 1


def _copying(copies: Copies, rates: Rates) -> float:
    moving = copies.pinned_bytes / rates.pinned + copies.pageable_bytes / rates.pageable
    return moving + copies.blocking * rates.wait + copies.queued * rates.operator


def _syncing(recipe: Recipe, sync: SyncCounts, rates: Rates) -> float:
    """The ranks gather, and then hand over. Nodes read files side by side."""
    ranks = recipe.trainer.parallel.ranks
    writers = math.ceil(ranks / NODE_DEVICES)
    on_disk = sync.disk / writers / rates.disk + sync.disk / rates.disk
    through_host = 2 * (sync.to_host + sync.disk / ranks) / rates.pageable
    # A worker takes in the whole model, whichever part it keeps.
    received = sync.worker_received / (rates.link if sync.broadcast else rates.memory)
    handed = max(received, sync.broadcast / rates.network) + 2 * sync.to_device / rates.memory
    return sync.rank_received / rates.among(ranks) + on_disk + through_host + handed
