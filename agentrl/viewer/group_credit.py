"""One saved group, with its credit as trained and under other estimators."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from agentrl.advantages.credit import Estimator, credited
from agentrl.advantages.results import Credit
from agentrl.advantages.trajectory import Floats
from agentrl.episode import ADVANTAGE_PART, Episode, Split, Turn
from agentrl.errors import InputError, suggest
from agentrl.experiments.credit.ground_truth_file import (
    MeasuredTurn,
    fingerprint,
    read_ground_truth,
)
from agentrl.store.episode_files import episode_file, read_step
from agentrl.store.saved_run import SavedRun, played_groups
from agentrl.viewer.episode_index import Stamp, stamp
from agentrl.viewer.shades import largest_of

AS_TRAINED = "as trained"

Place = tuple[int, int]
"""An episode's index in the group, and a turn's in the episode."""


class TurnCredit(NamedTuple):
    mean: float
    tokens: Floats | None
    """None if they all have the same."""
    trained: bool
    """If not, it sets no scale."""

    @classmethod
    def of(cls, turn: Turn, credit: Credit) -> Self:
        numbers = np.atleast_1d(credit)
        if not numbers.size:
            return cls(0.0, None, turn.trained)
        return cls(float(numbers.mean()), numbers if np.ptp(numbers) else None, turn.trained)

    @property
    def largest_token(self) -> float:
        return abs(self.mean) if self.tokens is None else float(np.abs(self.tokens).max())


@dataclass(frozen=True)
class Advantages:
    """Of a group's turns, under one estimator."""

    turns: dict[Place, TurnCredit]

    @cached_property
    def largest(self) -> float:
        return largest_of(credit.mean for credit in self.turns.values() if credit.trained)

    @cached_property
    def largest_token(self) -> float:
        return largest_of(credit.largest_token for credit in self.turns.values() if credit.trained)


@dataclass(frozen=True)
class GroupCredit:
    episodes: list[Episode]
    names: list[str]
    """Of the advantages that can be chosen."""
    chosen: str
    advantages: dict[str, Advantages]
    truth: dict[Place, MeasuredTurn]
    groups_of_the_step: list[int]
    problems: list[str]


def group_credit(
    run: SavedRun,
    place: tuple[Split, int, int],
    estimators: Mapping[str, Estimator],
    chosen: str | None,
    only_chosen: bool,
) -> GroupCredit:
    split, step, group = place
    file = episode_file(run.folder.episodes, step, split)
    of_the_step = _episodes(file, stamp(file)) if file.exists() else []
    if not (episodes := [episode for episode in of_the_step if episode.group == group]):
        raise InputError(f"{run.folder.path} has no {split} group {group} in step {step}.")
    stored = {
        (episode.index, number): TurnCredit.of(turn, turn.token_advantages)
        for episode in episodes
        for number, turn in enumerate(episode.turns)
        if has_credit(turn)
    }
    # Still a choice where it is empty, so that going from group to group keeps it.
    advantages = {AS_TRAINED: Advantages(stored)} if stored or chosen == AS_TRAINED else {}
    names, problems = [*advantages, *estimators], []
    if (chosen := chosen or names[0]) not in names:
        raise InputError(f"This group has no advantages under '{chosen}'. {suggest(chosen, names)}")
    for name in (name for name in estimators if name == chosen or not only_chosen):
        try:
            advantages[name] = _estimated(of_the_step, group, estimators[name])
        except InputError as error:
            advantages[name] = Advantages({})
            problems.append(str(error))
    try:
        truth = _truth(run, episodes)
    except InputError as error:
        truth = {}
        problems.append(str(error))
    groups = sorted({episode.group for episode in of_the_step})
    return GroupCredit(episodes, names, chosen, advantages, truth, groups, problems)


def has_credit(turn: Turn) -> bool:
    by_token = any(f"{name}/".startswith(ADVANTAGE_PART) for name in turn.columns)
    return by_token or turn.advantage is not None


def _estimated(of_the_step: list[Episode], group: int, estimator: Estimator) -> Advantages:
    """From the whole step, since some estimators whiten across its groups."""
    played = played_groups(of_the_step)
    return Advantages(
        {
            (episode.index, number): TurnCredit.of(episode.turns[number], credit)
            for each, result in zip(played, credited(played, estimator), strict=True)
            if each[0].group == group
            for episode, credits in zip(each, result, strict=True)
            for number, credit in enumerate(credits)
        }
    )


def _truth(run: SavedRun, episodes: list[Episode]) -> dict[Place, MeasuredTurn]:
    if (truth := read_ground_truth(run)) is None:
        return {}
    by_place = {(ep.step, ep.group, ep.index): ep for ep in episodes}
    return {
        (found.index, found.turn): found
        for found in truth.turns
        if (episode := by_place.get((found.step, found.group, found.index)))
        and found.fingerprint == fingerprint(episode, found.turn)
    }


@lru_cache(maxsize=2)
def _episodes(file: Path, stamp: Stamp | None) -> list[Episode]:
    return read_step(file)
