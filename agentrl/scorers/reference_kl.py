"""Each turn's divergence from the starting model, for `loss.kl_in=reward`."""

import torch

from agentrl.episode import Group, played_turns
from agentrl.scorers.models import Models
from agentrl.trainer.losses import divergence


async def score_kl(groups: list[Group], models: Models, form: str) -> None:
    policy, reference = [await models.logprobs(name, groups) for name in ("policy", "reference")]
    for turn, own, start in zip(played_turns(groups), policy, reference, strict=True):
        turn.scores["kl"] = sum(divergence(torch.from_numpy(own - start), form).tolist())
