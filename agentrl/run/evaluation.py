"""Playing the evaluation tasks, with any model. It needs no torch."""

from functools import partial

from agentrl.config.playing import RolloutConfig
from agentrl.engines.endpoint import Endpoint
from agentrl.episode import Episode
from agentrl.errors import RunError
from agentrl.metrics.statistics import failure_causes, forfeit_causes
from agentrl.metrics.terminal import Display
from agentrl.rollout.conversations import Model, OpenConversation
from agentrl.rollout.scheduler import Scheduler
from agentrl.rollout.served import EndpointConversation
from agentrl.run.setup.run_setup import RunSetup

_AGAINST_ITSELF = (
    "The policy was evaluated against itself. Where one role's win is another's loss, that shows "
    "nothing: set env.eval_opponent."
)


async def play_evaluation(
    setup: RunSetup, model: Model, display: Display, step: int, capacity: int | None = None
) -> list[Episode]:
    samples = setup.recipe.eval.samples
    display.phase("Evaluating", len(setup.eval_tasks) * samples)

    def evaluated(own: RolloutConfig) -> OpenConversation:
        return model(setup.recipe.eval.applied_to(own))

    play = setup.player(evaluated, display.advance)
    play_group = setup.group_player(evaluated, display.advance, samples)
    scheduler = Scheduler(play, play_group, setup.recipe.rollout.in_play(capacity))
    groups = await scheduler.play(setup.eval_tasks, step)
    episodes = [episode for group in groups for episode in group]
    for member in setup.members:
        own = [episode for episode in episodes if episode.member == member]
        if not own:  # its file is too small to spare any
            continue
        if all(episode.failed for episode in own):
            of = "" if member is None else f" of mix.{member}"
            raise RunError(f"Every evaluation episode{of} failed:\n{failure_causes(own)}")
        setup.charge_cuts(own)  # a task may have one episode, so all are its peers
        players = setup.members[member].players
        if players is not None and players.policy_roles[1:] and players.opponents["eval"] is None:
            display.say(_AGAINST_ITSELF, "yellow")
    if causes := failure_causes(episodes):
        display.say(f"Some evaluation episodes failed:\n{causes}", "yellow")
    if forfeits := forfeit_causes(episodes):
        display.say(f"Some evaluation episodes got the lowest reward:\n{forfeits}", "yellow")
    return episodes


def endpoint_model(setup: RunSetup, url: str) -> Model:
    recipe = setup.recipe
    endpoint = Endpoint(url, recipe.model.path, recipe.eval.api_key)
    return lambda limits: partial(EndpointConversation, endpoint, limits)
