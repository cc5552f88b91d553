"""A saved turn's Monte Carlo advantage: the mean total reward after its reply, less that before."""

import asyncio
import logging
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean, variance
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from agentrl.advantages.credit import Estimator
from agentrl.config.schema import Recipe
from agentrl.episode import Ending, Episode
from agentrl.errors import InputError, RunError
from agentrl.experiments.credit.comparison import compare
from agentrl.experiments.credit.ground_truth_file import (
    FORMAT,
    GroundTruth,
    MeasuredTurn,
    fingerprint,
    history_of,
    read_ground_truth,
    write_ground_truth,
)
from agentrl.experiments.credit.ranking import Ranking
from agentrl.metrics.statistics import counted_rewards, failure_causes, reward_floors
from agentrl.metrics.terminal import Display
from agentrl.rollout.conversations import Model
from agentrl.rollout.groups import independently
from agentrl.rollout.replay import Replay, check_replay, task_of
from agentrl.rollout.scheduler import Scheduler
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.setup.run_setup import RunSetup, make_setup
from agentrl.store.episode_files import read_step
from agentrl.store.saved_run import SavedRun

_log = logging.getLogger(__name__)


class _Value(NamedTuple):
    mean: float
    variance: float
    """Of the mean."""


def rank_by_ground_truth(
    run: SavedRun,
    estimators: Mapping[str, Estimator],
    steps: range | None,
    turns: int,
    samples: int,
    overrides: Mapping[str, Any],
) -> Ranking:
    """On all that the run has measured, now and earlier."""
    first = min(run.played(steps))
    compare(run, estimators, range(first, first + 1), top=0)  # an estimator fails before the wait
    measured = [turn.step for turn in _measure_and_store(run, steps, turns, samples, overrides)]
    ranking = compare(run, estimators, range(min(measured), max(measured) + 1), top=0).ground_truth
    assert ranking is not None
    return ranking


def _measure_and_store(
    run: SavedRun, steps: range | None, turns: int, samples: int, overrides: Mapping[str, Any]
) -> list[MeasuredTurn]:
    """Measure `turns` turns of `steps`, by default the first, and add them to those of the run."""
    files = run.played(steps)
    files = files if steps else {min(files): files[min(files)]}
    chosen = _choose(files, turns)
    # An episode holds its own task, so the task files need not be at hand.
    unneeded = {
        "tasks.train": None,
        "tasks.eval": None,
        "eval.tasks": 1,
        "eval.url": None,
        "eval.api_key": None,
    }
    _check_rewards(run.recipe(**unneeded | dict(overrides)))
    by_version = defaultdict(list)
    for episode, turn in chosen:
        version = 0 if "model.path" in overrides else episode.turns[turn].policy_version
        by_version[version or 0].append((episode, turn))
    if any(by_version) and run.recipe(**unneeded | dict(overrides)).engine.urls:
        raise InputError("--steps: a server in engine.urls cannot play a checkpoint. Unset it.")
    at_hand = [0, *run.folder.checkpoints.steps()]
    if missing := sorted(by_version.keys() - at_hand):
        raise InputError(
            f"--steps: the weights of step {missing[0]} played some of these episodes, and have no "
            f"checkpoint. Choose among steps {', '.join(str(step + 1) for step in at_hand)}, or "
            "name another model to play on in model.path."
        )

    async def measure(recipe: Recipe, own: Sequence[tuple[Episode, int]]) -> list[MeasuredTurn]:
        with closing(await make_setup("eval", recipe, "ground-truth", is_stored=True)) as setup:
            return await _measure(setup, own, samples)

    earlier = read_ground_truth(run)
    measured = {} if earlier is None else earlier.by_fingerprint()
    for version, own in sorted(by_version.items()):
        with _weights(run, version) as policy:
            recipe = run.recipe(**unneeded | policy | dict(overrides))
            measured |= {turn.fingerprint: turn for turn in run_interruptibly(measure(recipe, own))}
        model = str(run.folder.checkpoints.path(version)) if version else recipe.model.path
        write_ground_truth(run, GroundTruth(FORMAT, model, samples, list(measured.values())))
    return list(measured.values())


def _choose(files: Mapping[int, Path], wanted: int) -> list[tuple[Episode, int]]:
    """The turns of random episodes: one turn's "after" is then the next one's "before"."""
    rng, kept = random.Random(0), list[tuple[float, Episode]]()
    for path in files.values():
        kept += [(rng.random(), episode) for episode in read_step(path) if not episode.failed]
        kept = sorted(kept, key=lambda drawn: drawn[0])[:wanted]
    chosen = [(episode, turn) for _, episode in kept for turn in range(len(episode.turns))]
    if not chosen or not all(episode.turns[turn].logprobs for episode, turn in chosen):
        raise InputError(
            "These steps have no turns that a model sampled as tokens. "
            "Ground truth needs a run of `agentrl train`, or an evaluation without eval.url."
        )
    return chosen[:wanted]


@contextmanager
def _weights(run: SavedRun, version: int) -> Iterator[dict[str, str]]:
    """The override with which those weights play."""
    if not version:
        yield {}
        return
    from agentrl.run.exporting import export_checkpoint  # it imports torch

    with TemporaryDirectory(".partial", ".ground-truth-", run.folder.path) as folder:
        model = export_checkpoint(run.folder.path, Path(folder, "model"), step=version)
        yield {"model.path": str(model)}


async def _measure(
    setup: RunSetup, chosen: Sequence[tuple[Episode, int]], samples: int
) -> list[MeasuredTurn]:
    def point(episode: Episode, turns: int) -> tuple[int, int, str]:
        return episode.step, episode.group, history_of(episode, turns)

    # A group's episodes begin alike, so they share these points and what is measured there.
    points = {point(ep, at): (ep, at) for ep, turn in chosen for at in (turn, turn + 1)}
    display = Display()
    with display.live():
        for episode in {id(episode): episode for episode, _ in chosen}.values():
            member = setup.members[episode.member]
            await check_replay(member.env, member.pool, episode)
        from agentrl.run.runtime import open_runtime

        async with open_runtime(setup, display) as runtime:
            display.say(f"Playing {samples} continuations from each of {len(points)} points")
            display.phase("Playing", len(points))
            model, values = runtime.conversations, {}
            at_once, keys = max(1, runtime.concurrency // samples), list(points)
            for start in range(0, len(keys), at_once):
                batch = keys[start : start + at_once]
                playing = (_value(setup, model, *points[key], samples, display) for key in batch)
                results = await asyncio.gather(*playing, return_exceptions=True)
                for key, result in zip(batch, results, strict=True):
                    if isinstance(result, BaseException):
                        raise result
                    values[key] = result
    measured = []
    for episode, turn in chosen:
        before, after = values[point(episode, turn)], values[point(episode, turn + 1)]
        place = episode.step, episode.group, episode.index, turn, fingerprint(episode, turn)
        error = math.sqrt(before.variance + after.variance)
        measured.append(MeasuredTurn(*place, before.mean, after.mean, error))
    return measured


async def _value(
    setup: RunSetup, model: Model, saved: Episode, turns: int, samples: int, display: Display
) -> _Value:
    """The total reward to expect once the first `turns` turns are as saved."""
    if turns == len(saved.turns) and saved.ending is Ending.FORFEITED:  # alone, it would fail
        return _Value(saved.reward, 0.0)
    count = 1 if turns == len(saved.turns) else samples  # after the last turn nothing is open
    member = setup.members[saved.member]
    evaluated, limits = saved.split == "eval", member.recipe.rollout
    sampled_with = setup.recipe.eval.applied_to(limits) if evaluated else limits
    replay = Replay(saved, turns, model(sampled_with))
    play = member.loop(replay, lambda: None).play
    scheduler = Scheduler(play, independently(count), limits.in_play())
    (played,) = await scheduler.play([task_of(saved)], saved.step)
    replay.check()
    display.advance()
    if count > 1:
        setup.charge_cuts(played)
    whole = [episode for episode in played if not episode.failed]
    if len(whole) < min(count, 2):
        raise RunError(f"The continuations of a turn failed:\n{failure_causes(played)}")
    if len(whole) < count:
        display.say(f"Some continuations failed:\n{failure_causes(played)}", "yellow")
    if whole[0].unsettled:  # it has no peers here, and had them in the run
        whole[0].turns[-1].reward += saved.turns[-1].rewards.get("cut", 0)
    if not evaluated:
        member.estimator.shape(whole)
    totals = counted_rewards(played, reward_floors(played))
    return _Value(fmean(totals), variance(totals) / len(totals) if count > 1 else 0.0)


def _check_rewards(recipe: Recipe) -> None:
    """A continuation is played alone, and is not scored."""
    for own in recipe.members().values():
        if own.judge is not None and own.judge.scope == "group":
            raise InputError(
                "judge.scope: a lone continuation cannot be ranked. To measure the environment's "
                "rewards alone, add judge=null."
            )
        if own.scorer is not None:
            _log.warning("The ground truth leaves out any reward that %s adds.", own.scorer.id)
