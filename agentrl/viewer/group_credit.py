"""One saved group, with each turn's advantage as trained and under other estimators."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from agentrl.advantages.credit import Estimator, estimated
from agentrl.episode import Episode, Split
from agentrl.errors import InputError
from agentrl.experiments.ground_truth_file import MeasuredTurn, fingerprint, read_ground_truth
from agentrl.store.episode_files import episode_file, read_step
from agentrl.store.saved_run import SavedRun, played_groups
from agentrl.viewer.episode_index import Stamp, stamp

AS_TRAINED = "as trained"

Place = tuple[int, int]
"""An episode's index in the group, and a turn's in the episode."""


@dataclass(frozen=True)
class GroupCredit:
    episodes: list[Episode]
    advantages: dict[str, dict[Place, float]]
    truth: dict[Place, MeasuredTurn]
    groups_of_the_step: list[int]
    problems: list[str]


def group_credit(
    run: SavedRun, split: Split, step: int, group: int, estimators: Mapping[str, Estimator]
) -> GroupCredit:
    file = episode_file(run.folder.episodes, step, split)
    of_the_step = _episodes(file, stamp(file)) if file.exists() else []
    if not (episodes := [episode for episode in of_the_step if episode.group == group]):
        raise InputError(f"{run.folder.path} has no {split} group {group} in step {step}.")
    turns = {(ep.index, n): turn for ep in episodes for n, turn in enumerate(ep.turns)}
    stored = {place: turn.advantage for place, turn in turns.items() if turn.advantage is not None}
    advantages, problems = {AS_TRAINED: stored} if stored else {}, []

    # The whole step, since some estimators whiten across its groups.
    played = played_groups(of_the_step)
    for name, estimator in estimators.items():
        try:
            results = estimated(played, estimator)
        except InputError as error:
            problems.append(str(error))
            continue
        advantages[name] = {
            (episode.index, number): advantage
            for each, result in zip(played, results, strict=True)
            for episode, of_episode in zip(each, result, strict=True)
            for number, advantage in enumerate(of_episode.tolist())
            if episode.group == group
        }
    try:
        truth = _truth(run, episodes)
    except InputError as error:
        truth = {}
        problems.append(str(error))
    groups = sorted({episode.group for episode in of_the_step})
    return GroupCredit(episodes, advantages, truth, groups, problems)


def _truth(run: SavedRun, episodes: list[Episode]) -> dict[Place, MeasuredTurn]:
    if (truth := read_ground_truth(run)) is None:
        return {}
    measured = truth.by_fingerprint()
    return {
        (episode.index, number): found
        for episode in episodes
        for number in range(len(episode.turns))
        if (found := measured.get(fingerprint(episode, number)))
    }


@lru_cache(maxsize=2)
def _episodes(file: Path, stamp: Stamp | None) -> list[Episode]:
    return read_step(file)
