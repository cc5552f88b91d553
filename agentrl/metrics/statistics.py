"""Numbers about a set of episodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NotRequired, Protocol, TypedDict, TypeVar, cast

from agentrl.env.tasks.files import identity
from agentrl.episode import Ending, Episode
from agentrl.store.saved_run import Metrics

_Z_95 = 1.959964


class Outcome(Protocol):
    """As much of an episode as an evaluation's means need."""

    @property
    def member(self) -> str | None: ...
    @property
    def failed(self) -> bool: ...
    @property
    def success(self) -> bool | None: ...
    @property
    def reward(self) -> float: ...


_AnyOutcome = TypeVar("_AnyOutcome", bound=Outcome)
Floors = Mapping[str | None, float]


class AtK(TypedDict):
    k: int
    pass_at_k: float
    """The chance that any of k episodes of a task succeeds."""
    pass_at_k_interval: list[float]
    pass_hat_k: float
    """pass^k: the chance that all of them do."""
    pass_hat_k_interval: list[float]


class Results(TypedDict):
    episodes: int
    tasks: int
    success: float | None
    """avg@k. None if the environment never reports success."""
    success_interval: list[float] | None
    pass_at_k: float | None
    by_k: list[AtK]
    reward: float
    failed: int
    endings: dict[str, int]
    metrics: dict[str, float]


class Evaluation(Results):
    sources: dict[str, Results]
    mix: dict[str, Results]
    roles: NotRequired[dict[str, Results]]
    """Only if an environment has roles."""


def evaluation_of(episodes: Sequence[Episode]) -> Evaluation:
    floors = reward_floors(episodes)

    def scores_by(key: Callable[[Episode], str | None]) -> dict[str, Results]:
        return {name: _scores(of, floors) for name, of in _split(episodes, key).items()}

    def source(episode: Episode) -> str | None:
        in_mix = episode.member and episode.source
        return f"{episode.member}/{episode.source}" if in_mix else episode.source

    def role(episode: Episode) -> str | None:
        return episode.role and "/".join(filter(None, [episode.member, episode.role]))

    parts = {"sources": scores_by(source), "mix": scores_by(_member)}
    if roles := scores_by(role):
        parts["roles"] = roles
    return cast(Evaluation, {**_scores(episodes, floors), **parts})


def _task(episode: Episode) -> object:
    """Copies of a row are one task, sampled several times. In each role it is another task."""
    own = episode.group if episode.task is None else identity(episode.task)
    return episode.member, episode.role, own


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
        max(0.0, min(share, (share + z2 / 2 - half) / (1 + z2))),
        min(1.0, max(share, (share + z2 / 2 + half) / (1 + z2))),
    ]


def _by_k(tasks: Sequence[tuple[int, int]]) -> Iterator[AtK]:
    """From each task's episodes and successes: the means over all ways to pick k of the episodes.

    A task's estimate lies in 0..1, so it varies no more than a coin, and Wilson's interval holds.
    """
    counts = Counter(tasks)
    none, every = dict.fromkeys(counts, 1.0), dict.fromkeys(counts, 1.0)
    for picked in range(min((played for played, _ in counts), default=0)):
        for played, won in counts:
            none[played, won] *= max(played - won - picked, 0) / (played - picked)
            every[played, won] *= max(won - picked, 0) / (played - picked)
        any_wins = sum(counts[kind] * (1 - none[kind]) for kind in counts) / len(tasks)
        all_win = sum(counts[kind] * every[kind] for kind in counts) / len(tasks)
        yield AtK(
            k=picked + 1,
            pass_at_k=any_wins,
            pass_at_k_interval=_wilson_interval(any_wins, len(tasks)),
            pass_hat_k=all_win,
            pass_hat_k_interval=_wilson_interval(all_win, len(tasks)),
        )


def _scores(episodes: Sequence[Episode], floors: Floors) -> Results:
    played = [episode for episode in episodes if not episode.failed]
    outcomes = defaultdict(list)
    for episode in _judged(episodes):
        outcomes[_task(episode)].append(is_won(episode))
    tasks = [(len(own), sum(own)) for own in outcomes.values()]
    success = success_rate(episodes)
    return Results(
        episodes=len(episodes),
        tasks=len(set(map(_task, episodes))),
        success=success,
        success_interval=None if success is None else _wilson_interval(success, len(tasks)),
        pass_at_k=None if success is None else fmean(won > 0 for _, won in tasks),
        by_k=list(_by_k(tasks)),
        reward=fmean(counted_rewards(episodes, floors)),
        failed=len(episodes) - len(played),
        endings=_endings(episodes),
        metrics=_environment_metrics(played),
    )


def step_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Also by role and member of a mix. Only `success` and the counts include failed episodes.

    The charge for KL is left out, since only the trained groups are scored.
    """
    metrics = _step_metrics(episodes)
    for member, own in _split(episodes, _member).items():
        # Two environments may mean different things by one name.
        metrics = {k: v for k, v in metrics.items() if not k.startswith(("rewards/", "env/"))}
        metrics |= {f"mix/{member}/{name}": value for name, value in _step_metrics(own).items()}
    for prefix, own in _split(episodes, _prefix_of_role).items():
        metrics |= {f"{prefix}/{name}": value for name, value in _step_metrics(own).items()}
        # With roles, it no longer follows from `episodes` and the group's size.
        metrics["groups_played"] = len({episode.group for episode in episodes})
    return metrics


def _prefix_of_role(episode: Episode) -> str | None:
    in_mix = "" if episode.member is None else f"mix/{episode.member}/"
    return episode.role and f"{in_mix}roles/{episode.role}"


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
        "success": success_rate(episodes),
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
    hint = (
        "\nA reply that breaks its grader is forfeited only if another episode of its group "
        "finishes. If the replies are to blame, catch the error and pay a low reward."
    )
    return _causes(failed) + (hint if any(episode.provoked for episode in failed) else "")


def forfeit_causes(episodes: Sequence[Episode]) -> str:
    """A bug in a grader looks the same as a reply that it cannot parse, so the user must see it."""
    return _causes([episode for episode in episodes if episode.ending is Ending.FORFEITED])


def _causes(episodes: Sequence[Episode]) -> str:
    example = {episode.ending.value: episode.error for episode in reversed(episodes)}
    return "\n".join(f"  {n} {cause}: {example[cause]}" for cause, n in _endings(episodes).items())


def reward_floors(episodes: Iterable[Outcome]) -> Floors:
    """What a failed episode counts as, by member, so that failing never raises a score."""
    lowest = defaultdict[str | None, float](float)
    for episode in episodes:
        if not episode.failed:
            lowest[episode.member] = min(lowest[episode.member], episode.reward)
    return lowest


def counted_rewards(episodes: Iterable[Outcome], floors: Floors) -> list[float]:
    return [floors[episode.member] if episode.failed else episode.reward for episode in episodes]


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def success_rate(episodes: Sequence[Outcome]) -> float | None:
    return _mean(list(map(is_won, _judged(episodes))))


def is_won(episode: Outcome) -> bool:
    return bool(episode.success) and not episode.failed


def _judged(episodes: Sequence[_AnyOutcome]) -> list[_AnyOutcome]:
    """A member of a mix that never reports success has not lost, and is left out."""
    played = [episode for episode in episodes if not episode.failed]
    if not (reporting := {episode.member for episode in played if episode.success is not None}):
        return []
    silent = {episode.member for episode in played} - reporting
    return [episode for episode in episodes if episode.member not in silent]


def _endings(episodes: Sequence[Episode]) -> dict[str, int]:
    return dict(Counter(episode.ending.value for episode in episodes).most_common())


def _environment_metrics(played: Sequence[Episode]) -> dict[str, float]:
    """Each over the episodes that have it."""
    values = defaultdict(list)
    for episode in played:
        for name, value in episode.metrics.items():
            values[name].append(value)
    return {name: fmean(numbers) for name, numbers in values.items()}
