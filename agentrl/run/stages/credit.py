"""Stage 3: from rewards and scores to advantages. The estimators are in `agentrl/advantages`."""

from agentrl.advantages.credit import assign_advantages
from agentrl.episode import Group, played, played_turns
from agentrl.errors import InputError
from agentrl.run.setup.run_setup import RunSetup


def assign(setup: RunSetup, groups: list[Group], all_played: list[Group]) -> None:
    if setup.command != "train":
        return
    for turn in played_turns(groups):
        if setup.has_critic and turn.value is None:
            raise InputError("credit: the estimator needs the critic's values. Call score first.")
        if setup.has_kl_in_reward and "kl" not in turn.scores:
            raise InputError("credit: loss.kl_in=reward needs each turn's KL. Call score first.")
    if any(setup.members[ep.member].scorers and not ep.is_scored for ep in played(groups)):
        raise InputError("credit: the recipe has a scorer or a teacher. Call score first.")
    estimators = {name: member.estimator for name, member in setup.members.items()}
    for episode in played(all_played):  # the dropped ones too, since the metrics count them
        estimators[episode.member].shape([episode])
    assign_advantages(groups, estimators)
