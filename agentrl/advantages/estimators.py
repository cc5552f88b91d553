"""An estimator maps a step's groups to one number per turn, in float64."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from agentrl.advantages.trajectory import (
    Advantages,
    Floats,
    Groups,
    Trajectory,
    discounted_sums,
    is_flat,
    standardize,
)


def grpo(groups: Groups, normalize: bool = True) -> Advantages:
    """Each turn gets its episode's total reward, standardized over the group."""
    return [_on_every_turn(group, _of_totals(group, normalize)) for group in groups]


def rloo(groups: Groups) -> Advantages:
    """Each turn gets its episode's total reward, less the mean of the other episodes' totals."""
    advantages = []
    for group in groups:
        totals = _totals(group)
        others = totals if is_flat(totals) else (totals.sum() - totals) / (len(totals) - 1)
        advantages.append(_on_every_turn(group, totals - others))
    return advantages


def reinforce_pp(
    groups: Groups, normalize: bool = True, gamma: float = 1.0, group_baseline: bool = False
) -> Advantages:
    """Each turn gets its return, whitened over all the sampled tokens of the step."""

    def returns(group: Sequence[Trajectory]) -> list[Floats]:
        own = [episode.returns(gamma) for episode in group]
        if not group_baseline:
            return own
        # An episode that is over counts with its last return.
        longest = max(map(len, own))
        padded = np.array([np.pad(each, (0, longest - len(each)), "edge") for each in own])
        centred = np.transpose([standardize(turn, normalize=False) for turn in padded.T])
        return [centred[n, : len(each)] for n, each in enumerate(own)]

    return _whitened(returns, groups, normalize)


def per_step(groups: Groups, normalize: bool = True, gamma: float = 1.0) -> Advantages:
    """Turn t gets its return, standardized over the group's episodes that reach turn t."""
    return [
        _among_peers(group, [range(len(episode.rewards)) for episode in group], gamma, normalize)
        for group in groups
    ]


def gigpo(
    groups: Groups,
    normalize: bool = True,
    gamma: float = 0.95,
    step_weight: float = 1.0,
    weigh_by_turns: bool = False,
) -> Advantages:
    """GRPO's advantage, plus the return standardized over the group's turns in the same state."""
    advantages = []
    for group in groups:
        counts = [len(episode.rewards) for episode in group] if weigh_by_turns else None
        of_episodes = _of_totals(group, normalize, counts)
        of_turns = _among_peers(group, [episode.states for episode in group], gamma, normalize)
        pairs = zip(of_episodes, of_turns, strict=True)
        advantages.append([whole + step_weight * turns for whole, turns in pairs])
    return advantages


def turn_gae(
    groups: Groups, normalize: bool = False, gamma: float = 1.0, gae_lambda: float = 0.95
) -> Advantages:
    """Generalized advantage estimation over turns, from a critic's values."""

    def advantages(group: Sequence[Trajectory]) -> list[Floats]:
        return [gae(episode, gamma, gae_lambda) for episode in group]

    return _whitened(advantages, groups, True) if normalize else list(map(advantages, groups))


def none(groups: Groups) -> Advantages:
    """Rewards give no credit, so that a teacher or a scorer gives all of it."""
    return [[np.zeros_like(episode.rewards) for episode in group] for group in groups]


turn_gae.needs_values = True  # type: ignore[attr-defined]
for _compares in (grpo, rloo, per_step, gigpo):
    vars(_compares)["needs_groups"] = True


def gae(episode: Trajectory, gamma: float, gae_lambda: float) -> Floats:
    assert episode.values is not None
    following = np.append(episode.values[1:], episode.final_value)
    return discounted_sums(episode.rewards + gamma * following - episode.values, gamma * gae_lambda)


def _totals(group: Sequence[Trajectory]) -> Floats:
    return np.array([episode.rewards.sum() for episode in group])


def _z(values: Floats, uncharged: Floats, normalize: bool, counts: ArrayLike | None) -> Floats:
    """Where only charges tell the values apart, division would make the least one count in full."""
    return standardize(values, normalize and not is_flat(uncharged), counts)


def _uncharged(group: Sequence[Trajectory]) -> list[Trajectory]:
    return [episode.uncharged() for episode in group]


def _of_totals(
    group: Sequence[Trajectory], normalize: bool, counts: ArrayLike | None = None
) -> Floats:
    return _z(_totals(group), _totals(_uncharged(group)), normalize, counts)


def _on_every_turn(group: Sequence[Trajectory], scores: Floats) -> list[Floats]:
    pairs = zip(group, scores, strict=True)
    return [np.full_like(episode.rewards, score) for episode, score in pairs]


def _among_peers(
    group: Sequence[Trajectory], keys: Sequence[Sequence[Hashable]], gamma: float, normalize: bool
) -> list[Floats]:
    """Each turn's return, standardized over the turns that have the same key."""
    peers = defaultdict(list)
    for episode, episode_keys in enumerate(keys):
        for turn, key in enumerate(episode_keys):
            if key is not None:
                peers[key].append((episode, turn))
    both = [[episode.returns(gamma) for episode in each] for each in (group, _uncharged(group))]
    advantages = [np.zeros_like(episode.rewards) for episode in group]
    for places in peers.values():
        returns, uncharged = (np.array([each[ep][turn] for ep, turn in places]) for each in both)
        scores = _z(returns, uncharged, normalize, None)
        for (episode, turn), score in zip(places, scores, strict=True):
            advantages[episode][turn] = score
    return advantages


def _whitened(
    score: Callable[[Sequence[Trajectory]], list[Floats]], groups: Groups, normalize: bool
) -> Advantages:
    """Over the whole step, with each turn counted once for each of its tokens."""
    scores, uncharged = (
        np.concatenate([episode for group in step for episode in score(group)])
        for step in (groups, map(_uncharged, groups))
    )
    tokens = [episode.tokens for group in groups for episode in group]
    whitened = _z(scores, uncharged, normalize, np.concatenate(tokens))
    pieces = iter(np.split(whitened, np.cumsum(list(map(len, tokens)))))
    return [[next(pieces) for _ in group] for group in groups]
