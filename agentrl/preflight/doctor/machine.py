"""The doctor's checks that need torch: kernels, collectives and a whole step."""

import asyncio
import json
import math
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing, closing
from pathlib import Path

from agentrl.cluster.connection import connected
from agentrl.config.cluster import DeviceKind
from agentrl.config.loading import load_recipe
from agentrl.config.schema import Recipe
from agentrl.config.training import TrainerConfig
from agentrl.episode import played_turns
from agentrl.errors import InputError, RunError
from agentrl.metrics.terminal import Display
from agentrl.model.devices.backend import BACKENDS, device_count, find_device
from agentrl.model.hf.files import open_family
from agentrl.model.kernels.check import needs_of
from agentrl.preflight.doctor.child_checks import Answer, CheckResult, ask_this_python
from agentrl.run.runtime import open_runtime
from agentrl.run.setup.run_setup import make_setup
from agentrl.run.stages.rollout import Rollouts
from agentrl.trainer.rank import Rank

_USUAL_HEADS = 16, 8, 128


async def check_machine(recipe: Recipe | None, display: Display) -> AsyncIterator[CheckResult]:
    kind = find_device(recipe.cluster.device if recipe else None)
    yield CheckResult(True, f"{device_count(kind)} x {kind}")
    told, death = await asyncio.to_thread(_kernels, recipe, kind)
    for each in told:
        yield CheckResult(**each)
    if death is not None:
        advice = "trainer.kernels.NAME=false goes without one."
        yield CheckResult(False, f"The next kernel's check did not finish. {advice}\n      {death}")
        return
    try:
        yield await asyncio.to_thread(_collectives, recipe, kind)
        if recipe is not None:
            async for check in _one_step(recipe, display):
                yield check
    except RunError as error:
        yield CheckResult(False, str(error))


def _kernels(recipe: Recipe | None, kind: DeviceKind) -> Answer:
    trainer, heads = recipe.trainer if recipe else TrainerConfig(), _USUAL_HEADS
    needs = ["window", "delta_rule", "experts"]
    if recipe is not None:
        family = open_family(recipe.model)
        heads, needs = family.heads, needs_of([family])
    settings = trainer.model_dump(mode="json", include={"precision", "kernels", "share_prefixes"})
    return ask_this_python(
        "-m", "agentrl.preflight.doctor.kernel_probe", json.dumps([kind, heads, needs, settings])
    )


def _collectives(recipe: Recipe | None, kind: DeviceKind) -> CheckResult:
    """Between this machine's devices, or those of the recipe's cluster, started as a run's are."""
    is_local = recipe is None or recipe.cluster.address is None
    with connected(recipe or load_recipe({"model": {"path": "none"}})):
        from agentrl.cluster.ranks import RayTrainerGroup
        from agentrl.cluster.reservation import Reservation, cluster_device_kind

        ranks = 2 if kind == "cpu" else device_count(kind)
        if recipe is not None and not is_local:
            kind = recipe.cluster.device or cluster_device_kind()
            ranks = recipe.trainer.parallel.ranks
        with closing(Reservation(kind, ranks)) as reservation:
            RayTrainerGroup(reservation, range(ranks)).check_collectives()
    return CheckResult(
        True, f"{BACKENDS[kind]} on {ranks} ranks under Ray: all-reduce and all-to-all"
    )


async def _one_step(recipe: Recipe, display: Display) -> AsyncIterator[CheckResult]:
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
        setup = await make_setup("train", recipe.model_copy(update=update), "doctor")
    except InputError:
        shutil.rmtree(folder)
        raise
    with closing(setup):
        async with open_runtime(setup, display) as runtime:
            trainers, engine = runtime.trainers, runtime.engine
            assert trainers is not None and engine is not None
            await engine.publish(0)
            rollouts = Rollouts(runtime)
            async with aclosing(rollouts.scheduler):
                groups = await rollouts.play(step=1, version=0)
            turns = played_turns(groups)
            yield CheckResult(
                True, f"rollout: {sum(len(turn.sampled_ids) for turn in turns)} tokens"
            )
            for turn in turns:  # so that the weights move even if the rewards were equal
                turn.advantage, turn.scores["value_target"] = 1.0, 0.0
            await engine.release()
            report = await runtime.compute.run(lambda: trainers.run(Rank.update, groups, 1, 0))
            norm, gap = report.metrics()["grad_norm"] or 0, report.total.gap or 0
            yield CheckResult(
                not report.gap_too_wide, f"log-prob gap {gap:.0e}, limit {runtime.gap_limit}"
            )
            yield CheckResult(0 < norm < math.inf, f"update: gradient norm {norm:.3g}")
            await engine.publish(1)
            probe = engine.take_counters().probe_gap
            yield CheckResult(True, "sync" + ("" if probe is None else f": probe gap {probe:.0e}"))
    shutil.rmtree(folder)  # after a failure it stays, for the engine's log
