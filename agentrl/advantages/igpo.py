"""Information gain (IGPO): a turn is paid for how much likelier it made the right answer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from agentrl.advantages.trajectory import Trajectory, standardize
from agentrl.episode import Action, Episode
from agentrl.scorers import Models, Probe


async def score_answers(groups: list[list[Episode]], models: Models) -> None:
    episodes = [episode for group in groups for episode in group]
    probes = [Probe(turn, reply=_gold(ep)) for ep in episodes for turn in ep.turns]
    for probe, scored in zip(probes, await models.score("policy", probes), strict=True):
        probe.turn.scores["answer_logprob"] = float(scored.logprobs.mean())


def igpo(
    groups: Sequence[Sequence[Trajectory]],
    normalize: bool = True,
    gamma: float = 1.0,
    separate: bool = False,
) -> list[list[NDArray[np.float64]]]:
    """The last turn is paid the total reward. All pay is standardized over the group."""
    advantages = []
    for group in groups:
        paid = [np.append(np.diff(_beliefs(each)), each.rewards.sum()) for each in group]
        ends, scores = np.cumsum(list(map(len, paid))), np.concatenate(paid)
        is_outcome = np.isin(np.arange(len(scores)), ends - 1)
        for part in (is_outcome, ~is_outcome) if separate else (slice(None),):
            scores[part] = standardize(scores[part], normalize)
        pairs = zip(group, np.split(scores, ends[:-1]), strict=True)
        advantages.append([replace(each, rewards=own).returns(gamma) for each, own in pairs])
    return advantages


def _gold(episode: Episode) -> Action:
    gold = episode.info.get("gold_reply", (episode.task or {}).get("answer"))
    if not isinstance(gold, str | int | float):
        raise ValueError("it needs info['gold_reply'] from reset, or one `answer` in the task")
    return Action(str(gold))


def _beliefs(trajectory: Trajectory) -> list[float]:
    episode = trajectory.episode
    if episode is None or any("answer_logprob" not in turn.scores for turn in episode.turns):
        raise ValueError("it needs the scores that a run with advantage.estimator=igpo stores")
    return [turn.scores["answer_logprob"] for turn in episode.turns]


igpo.scorer = score_answers  # type: ignore[attr-defined]
igpo.needs_groups = True  # type: ignore[attr-defined]
