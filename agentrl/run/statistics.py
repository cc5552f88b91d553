"""Numbers about a set of episodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

from agentrl.episode import Episode

Metrics = dict[str, float | None]


class Evaluation(TypedDict):
    episodes: int
    success: float | None
    """None if the environment never reports it."""
    reward: float
    failed: int
    endings: dict[str, int]
    metrics: dict[str, float]


def evaluation_of(episodes: Sequence[Episode]) -> Evaluation:
    """A failed episode adds nothing, but stays in the denominator."""
    played = [episode for episode in episodes if not episode.failed]
    return Evaluation(
        episodes=len(episodes),
        success=_success(played, among=len(episodes)),
        reward=sum(episode.reward for episode in played) / len(episodes),
        failed=len(episodes) - len(played),
        endings=_endings(episodes),
        metrics=_environment_metrics(played),
    )


def step_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Means over the episodes that did not fail."""
    played = [episode for episode in episodes if not episode.failed]
    turns = [turn for episode in played for turn in episode.turns]
    parts: defaultdict[str, float] = defaultdict(float)
    for turn in turns:
        for name, value in turn.rewards.items():
            parts[f"rewards/{name}"] += value / len(played)
    return {
        "reward": _mean([episode.reward for episode in played]),
        "success": _success(played, among=len(played)),
        "episodes": len(episodes),
        "failed": len(episodes) - len(played),
        "turns": _mean([len(episode.turns) for episode in played]),
        "reply_tokens": _mean([len(turn.sampled_ids) for turn in turns]),
        "replies_cut": _mean([turn.finish_reason == "length" for turn in turns]),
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


def _success(played: Sequence[Episode], among: int) -> float | None:
    reported = [episode.success for episode in played if episode.success is not None]
    return sum(reported) / among if reported else None


def _endings(episodes: Sequence[Episode]) -> dict[str, int]:
    return dict(Counter(episode.ending.value for episode in episodes).most_common())


def _environment_metrics(played: Sequence[Episode]) -> dict[str, float]:
    """Each over the episodes that have it."""
    values = defaultdict(list)
    for episode in played:
        for name, value in episode.metrics.items():
            values[name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}
