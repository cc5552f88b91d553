"""The critic's values, for an estimator that needs them."""

from agentrl.episode import Group, played
from agentrl.scorers.models import RunModels


async def score_values(groups: list[Group], models: RunModels) -> None:
    for episode, values in zip(played(groups), await models.values(groups), strict=True):
        *before_turns, episode.final_value = values
        for turn, value in zip(episode.turns, before_turns, strict=True):
            turn.value = value
