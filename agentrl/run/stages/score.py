"""Stage 2: what credit needs from models. The scorers themselves are in `agentrl/scorers`."""

from functools import partial

from agentrl.run.setup import RunSetup
from agentrl.scorers.models import Scorer
from agentrl.scorers.reference_kl import score_kl
from agentrl.scorers.values import score_values


def scorers_for(setup: RunSetup) -> list[Scorer]:
    scorers: list[Scorer] = []
    if setup.has_kl_in_reward:
        scorers.append(partial(score_kl, form=setup.recipe.loss.kl_form))
    if setup.has_critic:
        scorers.append(score_values)
    return scorers
