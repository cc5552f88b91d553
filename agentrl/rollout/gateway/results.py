"""What a function returned, as the rewards of its episode's turns."""

from collections.abc import Mapping

import numpy as np

from agentrl.env.outcomes import ContractError, finite_rewards, step_outcome
from agentrl.episode import Episode
from agentrl.rollout.gateway.calls import Calls

_KEYS = {"reward", "rewards", "success", "metrics"}


def pay(episode: Episode, calls: Calls, result: object) -> None:
    fields = result if isinstance(result, Mapping) else {"reward": result}
    if "reward" not in fields or not _KEYS.issuperset(fields):
        rule = "a dict must hold reward, and may hold rewards, success and metrics"
        raise ContractError(rule, result)
    given, turns = fields["reward"], episode.turns
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, Mapping):
        answer_ids = calls.answer_ids
        if unknown := [key for key in given if key not in answer_ids]:
            raise ContractError("rewards by call need the ids of the completions", unknown[0])
        given = [given.get(answer_id, 0.0) for answer_id in answer_ids]
    elif not isinstance(given, list | tuple):
        given = [0.0] * (len(turns) - 1) + [given]
    elif calls.overlapped:
        problem = "calls overlapped, so they have no order: give {'reward': {completion.id: n}}"
        raise ContractError(problem, given)
    if len(given) != len(turns):
        raise ContractError(f"{len(turns)} calls were answered, and each needs a reward", given)
    outcome = step_outcome(("", 0.0, True, False, fields))
    turns[-1].rewards = outcome.rewards
    for turn, reward in zip(turns, finite_rewards(given), strict=True):
        turn.reward = reward
    episode.success, episode.metrics = outcome.success, outcome.metrics
