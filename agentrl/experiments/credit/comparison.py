"""What several estimators make of a run's saved episodes. It needs no model and no torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agentrl.advantages.credit import ESTIMATORS, Estimator, estimated, flattened, load_estimator
from agentrl.advantages.trajectory import Floats, Groups, trajectory_of
from agentrl.config.loading import parse_overrides
from agentrl.episode import by_role
from agentrl.errors import InputError
from agentrl.experiments.argument_lists import split_call, split_list
from agentrl.experiments.credit.ground_truth_file import (
    MeasuredTurn,
    fingerprint,
    read_ground_truth,
)
from agentrl.experiments.credit.ranking import Ranking, rank, signs
from agentrl.store.episode_files import read_step, read_table
from agentrl.store.saved_run import SavedRun, played_groups


@dataclass(frozen=True)
class Spread:
    turns_with_signal: float
    groups_with_signal: float
    mean: float
    variance: float


@dataclass(frozen=True)
class Disagreement:
    step: int
    group: int
    index: int
    turn: int
    """Counted from 0."""
    reply: str
    rewards: list[float]
    """Of each of the episode's turns."""
    advantages: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    steps: int
    groups: int
    episodes: int
    turns: int
    estimators: dict[str, Spread]
    state_group_sizes: dict[int, int]
    """How many sets of a group's turns in one state have each size."""
    sign_agreement: dict[str, dict[str, float | None]]
    """On the turns where both have signal."""
    disagreements: list[Disagreement]
    ground_truth: Ranking | None


def named_estimators(run: SavedRun, text: str | None) -> dict[str, Estimator]:
    """From a list such as `grpo,gigpo(gamma=0.9)`. By default, the built-in ones that can run."""
    if text is None:
        files = run.files("train")
        critic = bool(files) and _has_values(files[min(files)])
        # These say nothing of their own about a run that did not train with them.
        idle = {"tree", "igpo"} - _own_estimators(run) | {"none"}
        built_in = {name: load_estimator(name, {}) for name in ESTIMATORS if name not in idle}
        return {name: each for name, each in built_in.items() if critic or not each.needs_values}
    estimators = {}
    for item in split_list(text):
        if not item:
            raise InputError(f"--estimators: '{text}' has an empty entry.")
        if item == "trained":
            estimators[item] = Estimator(item, _as_trained, {})
            continue
        name, options = split_call(item)
        try:
            estimators[item] = load_estimator(name, parse_overrides(options))
        except InputError as error:
            cause = re.sub(r"^advantage\.(estimator: |options[.:] ?)?", "", str(error))
            raise InputError(f"--estimators: {cause}") from error
    return estimators


def compare(
    run: SavedRun, estimators: Mapping[str, Estimator], steps: range | None = None, top: int = 5
) -> Comparison:
    """A step at a time, so that only numbers are kept."""
    files, truth = run.played(steps), read_ground_truth(run)
    wanted = {} if truth is None else truth.by_fingerprint()
    measured_steps = {turn.step for turn in wanted.values()}
    places: list[tuple[int, int, int, int]] = []
    measured: dict[int, MeasuredTurn] = {}  # by the index in `places`
    pieces, sizes = defaultdict(list), Counter[int]()
    for step, path in files.items():
        groups = played_groups(read_step(path))
        trajectories = [list(map(trajectory_of, own)) for group in groups for own in by_role(group)]
        for name, estimator in estimators.items():
            pieces[name].append(flattened(estimated(groups, estimator)))
        for group in trajectories:
            sizes.update(Counter(state for episode in group for state in episode.states).values())
        for episode in (episode for played in groups for episode in played):
            for turn in range(len(episode.turns)):
                if step in measured_steps and (found := wanted.get(fingerprint(episode, turn))):
                    measured[len(places)] = found
                places.append((step, episode.group, episode.index, turn))
    if not places:
        raise InputError(f"Every episode of these steps of {run.folder.path} failed.")
    advantages = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
    group_of = np.unique(np.array(places)[:, :2], axis=0, return_inverse=True)[1].ravel()
    return Comparison(
        steps=len(files),
        groups=int(group_of.max()) + 1,
        episodes=sum(place[3] == 0 for place in places),
        turns=len(places),
        estimators={name: _spread(of, group_of) for name, of in advantages.items()},
        state_group_sizes=dict(sorted(sizes.items())),
        sign_agreement={
            name: {other: _agreement(of, advantages[other]) for other in advantages}
            for name, of in advantages.items()
        },
        disagreements=[
            _disagreement(files, places[row], {n: float(of[row]) for n, of in advantages.items()})
            for row in _most_disputed(list(advantages.values()), top)
        ],
        ground_truth=_ranking(advantages, measured, group_of),
    )


def _as_trained(groups: Groups) -> list[list[list[Floats]]]:
    episodes = [[each.episode for each in group if each.episode is not None] for group in groups]
    return [[[turn.token_advantages for turn in ep.turns] for ep in group] for group in episodes]


def _own_estimators(run: SavedRun) -> set[str]:
    """Those that all the members of its mix had."""
    try:
        names = {own.advantage.estimator for own in run.folder.stored_recipe().members().values()}
    except InputError:  # the episodes can be compared without it
        return set()
    return names if len(names) == 1 else set()


def _has_values(file: Path) -> bool:
    try:
        episodes = read_table(file, ["turns.list.element.value"])["turns"].to_pylist()
    except InputError:  # reported when that step is asked for
        return False
    return any(turn["value"] is not None for turns in episodes for turn in turns)


def _spread(advantages: Floats, group_of: NDArray[np.intp]) -> Spread:
    signal = signs(advantages) != 0
    return Spread(
        turns_with_signal=float(signal.mean()),
        groups_with_signal=float(np.mean(np.bincount(group_of, signal) > 0)),
        mean=float(advantages.mean()),
        variance=float(advantages.var()),
    )


def _agreement(first: Floats, second: Floats) -> float | None:
    products = signs(first) * signs(second)
    return float(np.mean(products[products != 0] > 0)) if products.any() else None


def _most_disputed(advantages: Sequence[Floats], count: int) -> list[int]:
    """By how hard two pull in opposite ways, then by the widest gap, each scaled to unit size."""
    if len(advantages) < 2:
        return []
    scaled = [of / (np.sqrt(np.mean(of**2)) or 1) for of in advantages]
    gap = np.ptp(scaled, axis=0)
    opposed = np.minimum(np.max(scaled, axis=0), -np.min(scaled, axis=0)).clip(min=0)
    return [int(row) for row in np.lexsort((-gap, -opposed))[:count] if opposed[row] > 1e-4]


def _disagreement(
    files: Mapping[int, Path], place: tuple[int, int, int, int], advantages: dict[str, float]
) -> Disagreement:
    step, group, index, turn = place
    episode = next(ep for ep in read_step(files[step]) if (ep.group, ep.index) == (group, index))
    rewards = [each.reward for each in episode.turns]
    return Disagreement(*place, episode.turns[turn].reply, rewards, advantages)


def _ranking(
    advantages: Mapping[str, Floats],
    measured: Mapping[int, MeasuredTurn],
    group_of: NDArray[np.intp],
) -> Ranking | None:
    if not (rows := list(measured)):
        return None
    truth = np.array([turn.advantage for turn in measured.values()])
    errors = np.array([turn.error for turn in measured.values()])
    return rank({name: of[rows] for name, of in advantages.items()}, truth, errors, group_of[rows])
