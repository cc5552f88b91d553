"""Numbers about a set of episodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TypedDict

from agentrl.advantages.shaping import failure_rewards
from agentrl.env.task_files import identity
from agentrl.episode import Episode
from agentrl.store.saved_run import Metrics

_Z_95 = 1.959964


class Results(TypedDict):
    episodes: int
    tasks: int
    success: float | None
    """avg@k. None if the environment never reports success."""
    success_interval: list[float] | None
    pass_at_k: float | None
    reward: float
    failed: int
    endings: dict[str, int]
    metrics: dict[str, float]


class Evaluation(Results):
    sources: dict[str, Results]
    mix: dict[str, Results]


def evaluation_of(episodes: Sequence[Episode]) -> Evaluation:
    floors = failure_rewards((ep.member, ep.reward) for ep in episodes if not ep.failed)

    def scores_by(key: Callable[[Episode], str | None]) -> dict[str, Results]:
        return {name: _scores(of, floors) for name, of in _split(episodes, key).items()}

    def source(episode: Episode) -> str | None:
        in_mix = episode.member and episode.source
        return f"{episode.member}/{episode.source}" if in_mix else episode.source

    return {**_scores(episodes, floors), "sources": scores_by(source), "mix": scores_by(_member)}


def _task(episode: Episode) -> object:
    """Copies of a row are one task, sampled several times."""
    return episode.member, episode.group if episode.task is None else identity(episode.task)


def _member(episode: Episode) -> str | None:
    return episode.member


def _split(
    episodes: Sequence[Episode], key: Callable[[Episode], str | None]
) -> dict[str, list[Episode]]:
    parts = defaultdict(list)
    for episode in episodes:
        if (name := key(episode)) is not None:
            parts[name].append(episode)
    return dict(parts)


def _wilson_interval(share: float, tasks: int) -> list[float]:
    """At 95%. A task's episodes are not independent, so each task counts once."""
    z2 = _Z_95**2 / tasks
    half = math.sqrt(z2 * share * (1 - share) + z2**2 / 4)
    return [
        max(0.0, (share + z2 / 2 - half) / (1 + z2)),
        min(1.0, (share + z2 / 2 + half) / (1 + z2)),
    ]


def _scores(episodes: Sequence[Episode], floors: Mapping[str | None, float]) -> Results:
    """A failed episode is no success, and earns its member's floor."""
    played = [episode for episode in episodes if not episode.failed]
    tasks = len(set(map(_task, episodes)))
    solved = len({_task(episode) for episode in played if episode.success})
    success = _success(episodes)
    return Results(
        episodes=len(episodes),
        tasks=tasks,
        success=success,
        success_interval=None if success is None else _wilson_interval(success, tasks),
        pass_at_k=None if success is None else solved / tasks,
        reward=fmean(floors[ep.member] if ep.failed else ep.reward for ep in episodes),
        failed=len(episodes) - len(played),
        endings=_endings(episodes),
        metrics=_environment_metrics(played),
    )


def step_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Also for each member of a mix. Only `success` and the counts include failed episodes.

    The charge for KL is left out, since only the trained groups are scored.
    """
    metrics = _step_metrics(episodes)
    for member, own in _split(episodes, _member).items():
        # Two environments may mean different things by one name.
        metrics = {k: v for k, v in metrics.items() if not k.startswith(("rewards/", "env/"))}
        metrics |= {f"mix/{member}/{name}": value for name, value in _step_metrics(own).items()}
    return metrics


def _step_metrics(episodes: Sequence[Episode]) -> Metrics:
    played = [episode for episode in episodes if not episode.failed]
    turns = [turn for episode in played for turn in episode.turns]
    parts: defaultdict[str, float] = defaultdict(float)
    for turn in turns:
        for name, value in turn.rewards.items():
            if name != "kl" or name not in turn.charges:
                parts[f"rewards/{name}"] += value / len(played)
    return {
        "reward": _mean(
            [ep.reward - sum(t.charges.get("kl", 0) for t in ep.turns) for ep in played]
        ),
        "success": _success(episodes),
        "episodes": len(episodes),
        "failed": len(episodes) - len(played),
        "turns": _mean([len(episode.turns) for episode in played]),
        "reply_tokens": _mean([len(turn.sampled_ids) for turn in turns]),
        "replies_cut": _mean([turn.finish_reason == "length" for turn in turns]),
        "malformed_calls": _mean([any(c.error for c in t.action.tool_calls) for t in turns]),
        **parts,
        **{f"endings/{ending}": count for ending, count in _endings(episodes).items()},
        **{f"env/{name}": value for name, value in _environment_metrics(played).items()},
    }


def failure_causes(episodes: Sequence[Episode]) -> str:
    """A line for each cause, with its count and its first message."""
    failed = [episode for episode in episodes if episode.failed]
    example = {episode.ending.value: episode.error for episode in reversed(failed)}
    return "\n".join(f"  {n} {cause}: {example[cause]}" for cause, n in _endings(failed).items())


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _success(episodes: Sequence[Episode]) -> float | None:
    """A member of a mix that never reports success has not lost, and is left out."""
    played = [episode for episode in episodes if not episode.failed]
    if not (reporting := {episode.member for episode in played if episode.success is not None}):
        return None
    silent = {episode.member for episode in played} - reporting
    among = sum(episode.member not in silent for episode in episodes)
    return sum(bool(episode.success) for episode in played) / among


def _endings(episodes: Sequence[Episode]) -> dict[str, int]:
    return dict(Counter(episode.ending.value for episode in episodes).most_common())


def _environment_metrics(played: Sequence[Episode]) -> dict[str, float]:
    """Each over the episodes that have it."""
    values = defaultdict(list)
    for episode in played:
        for name, value in episode.metrics.items():
            values[name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}
