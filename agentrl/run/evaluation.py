"""Playing the evaluation tasks, with any model. It needs no torch."""

from collections.abc import Callable
from functools import partial

from agentrl.config.playing import RolloutConfig
from agentrl.engines.endpoint import Endpoint
from agentrl.episode import Episode
from agentrl.errors import RunError
from agentrl.rollout.conversations import EndpointConversation, OpenConversation
from agentrl.run.display import Display
from agentrl.run.plan import Plan
from agentrl.run.statistics import failure_causes

Model = Callable[[RolloutConfig], OpenConversation]


async def play_evaluation(plan: Plan, model: Model, display: Display, step: int) -> list[Episode]:
    samples = plan.recipe.eval.samples
    display.phase("Evaluating", len(plan.eval_tasks) * samples)
    player = model(plan.recipe.eval.applied_to(plan.recipe.rollout))
    groups = await plan.agent_loop(player, display.advance).play_groups(
        plan.eval_tasks, samples, step
    )
    episodes = [episode for group in groups for episode in group]
    if all(episode.failed for episode in episodes):
        raise RunError(f"Every evaluation episode failed:\n{failure_causes(episodes)}")
    if causes := failure_causes(episodes):
        display.say(f"Some evaluation episodes failed:\n{causes}", "yellow")
    return episodes


def endpoint_model(plan: Plan, url: str) -> Model:
    recipe = plan.recipe
    endpoint = Endpoint(url, recipe.model.path, recipe.eval.api_key)
    return lambda limits: partial(EndpointConversation, endpoint, limits)
