"""`agentrl doctor`: whether this machine can train, from versions up to a whole step."""

import asyncio
import math
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from pathlib import Path

import torch

from agentrl.cluster.connection import connected
from agentrl.config.cluster import DeviceKind
from agentrl.config.loading import load_recipe
from agentrl.config.schema import Recipe
from agentrl.config.training import TrainerConfig
from agentrl.errors import InputError, RunError
from agentrl.model.devices import BACKENDS, claim_device, device_count, find_device, kernels_for
from agentrl.model.files import head_size, open_config
from agentrl.model.kernel_check import check_kernels
from agentrl.run.display import Display
from agentrl.run.plan import make_plan
from agentrl.run.sources import open_source
from agentrl.run.versions import Check
from agentrl.run.workbench import open_workbench
from agentrl.trainer.rank import Rank
from agentrl.trainer.rows import played

_USUAL_HEADS = 16, 8, 128


async def check_machine(recipe: Recipe | None, display: Display) -> AsyncIterator[Check]:
    kind = find_device(recipe.cluster.device if recipe else None)
    yield Check(True, f"{device_count(kind)} x {kind}")
    for check in _kernels(recipe, kind):
        yield check
    try:
        yield await asyncio.to_thread(_collectives, recipe, kind)
        if recipe is not None:
            async for check in _one_step(recipe, display):
                yield check
    except RunError as error:
        yield Check(False, str(error))


def _kernels(recipe: Recipe | None, kind: DeviceKind) -> Iterator[Check]:
    trainer, heads = recipe.trainer if recipe else TrainerConfig(), _USUAL_HEADS
    if recipe is not None:
        config = open_config(recipe.model)
        heads = config.num_attention_heads, config.num_key_value_heads, head_size(config)
    bf16 = trainer.uses_bf16(kind)
    kernels = kernels_for(kind, bf16, trainer.kernels)
    dtype = torch.bfloat16 if bf16 else torch.float32
    for kernel, is_right, detail in check_kernels(
        kernels, claim_device(kind), dtype, heads, trainer.share_prefixes
    ):
        advice = "" if is_right else f". trainer.kernels.{kernel}=false goes without it."
        yield Check(is_right, f"{kernel} in {'bf16' if bf16 else 'fp32'}: {detail}{advice}")


def _collectives(recipe: Recipe | None, kind: DeviceKind) -> Check:
    """Between this machine's devices, or those of the recipe's cluster, started as a run's are."""
    is_local = recipe is None or recipe.cluster.address is None
    with connected(recipe or load_recipe({"model": {"path": "none"}})):
        from agentrl.cluster.ranks import RayTeam
        from agentrl.cluster.reservation import Reservation, cluster_device_kind

        ranks = 2 if kind == "cpu" else device_count(kind)
        if recipe is not None and not is_local:
            kind = recipe.cluster.device or cluster_device_kind()
            ranks = recipe.trainer.parallel.ranks
        with closing(Reservation(kind, ranks)) as reservation:
            RayTeam(reservation, range(ranks)).check_collectives()
    return Check(True, f"{BACKENDS[kind]} on {ranks} ranks under Ray: all-reduce and all-to-all")


async def _one_step(recipe: Recipe, display: Display) -> AsyncIterator[Check]:
    # Beside the run's own folder, since every node must see it.
    parent = Path(recipe.run.dir or "runs/run").expanduser().parent
    parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="doctor-", dir=parent)
    small = {
        "rollout": {"tasks_per_step": 1, "group_size": 2, "max_refills": 0},
        "advantage": {"drop_flat_groups": False},
        "run": {"dir": folder, "steps": 1, "epochs": None},
    }
    update = {name: getattr(recipe, name).model_copy(update=keys) for name, keys in small.items()}
    try:
        plan = await make_plan("train", recipe.model_copy(update=update), "doctor")
    except InputError:
        shutil.rmtree(folder)
        raise
    with closing(plan):
        async with open_workbench(plan, display) as bench:
            team, engine = bench.team, bench.engine
            assert team is not None and engine is not None
            await engine.publish(0)
            async with open_source(bench) as next_batch:
                groups = (await next_batch(1, 0)).groups
            turns = [turn for episode in played(groups) for turn in episode.turns]
            yield Check(True, f"rollout: {sum(len(turn.sampled_ids) for turn in turns)} tokens")
            for turn in turns:  # so that the weights move even if the rewards were equal
                turn.advantage = 1.0
            targets = [[0.0] * len(episode.turns) for episode in played(groups)]
            await engine.release()
            report = await bench.compute.run(lambda: team.run(Rank.update, groups, 1, 0, targets))
            norm, gap = report.metrics()["grad_norm"] or 0, report.total.gap or 0
            yield Check(not report.gap_too_wide, f"log-prob gap {gap:.0e}, limit {bench.gap_limit}")
            yield Check(0 < norm < math.inf, f"update: gradient norm {norm:.3g}")
            await engine.publish(1)
            probe = engine.take_counters().probe_gap
            yield Check(True, "sync" + ("" if probe is None else f": probe gap {probe:.0e}"))
    shutil.rmtree(folder)  # after a failure it stays, for the engine's log
