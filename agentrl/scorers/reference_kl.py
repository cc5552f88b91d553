"""Each turn's divergence from the starting model, for `loss.kl_in=reward`."""

import torch

from agentrl.episode import Group, played_turns
from agentrl.scorers.models import RunModels
from agentrl.scorers.probes import Probe
from agentrl.trainer.losses import divergence


async def score_kl(groups: list[Group], models: RunModels, form: str, temperature: float) -> None:
    probes = list(map(Probe, played_turns(groups)))
    policy, start = [await models.score(n, probes, temperature) for n in ("policy", "reference")]
    for probe, now, then in zip(probes, policy, start, strict=True):
        log_ratio = torch.from_numpy(now.logprobs - then.logprobs)
        probe.turn.scores["kl"] = float(divergence(log_ratio, form).sum())
