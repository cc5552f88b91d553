"""IGPO and distillation as a stranger would write them, from the docs and the public names."""

import numpy as np

from agentrl import Action
from agentrl.advantages import standardize
from agentrl.scorers import Probe


async def beliefs(groups, models):
    episodes = [episode for group in groups for episode in group]
    probes = [Probe(t, reply=Action(ep.info["gold_reply"])) for ep in episodes for t in ep.turns]
    for probe, scored in zip(probes, await models.score("policy", probes), strict=True):
        probe.turn.scores["belief"] = scored.logprobs.mean()


def information_gain(groups, gamma=1.0):
    advantages = []
    for group in groups:
        paid = []
        for each in group:
            gains = np.diff([turn.scores["belief"] for turn in each.episode.turns])
            paid.append([*gains, each.rewards.sum()])
        scores = iter(standardize(np.concatenate(paid)))
        own = [np.array([next(scores) for _ in each]) for each in paid]
        sums = [[z[t:] @ gamma ** np.arange(len(z) - t) for t in range(len(z))] for z in own]
        advantages.append(sums)
    return advantages


async def ask_teacher(groups, models):
    turns = [turn for group in groups for episode in group for turn in episode.turns]
    for turn, scored in zip(turns, await models.score("big", map(Probe, turns)), strict=True):
        turn.columns["big"] = scored.logprobs


def towards_teacher(groups, weight=1.0):
    def credit(turn):
        return weight * (turn.columns["big"] - turn.logprobs)

    return [[list(map(credit, each.episode.turns)) for each in group] for group in groups]
