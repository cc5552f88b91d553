"""Playing the evaluation tasks, with any model. It needs no torch."""

from functools import partial

from agentrl.engines.endpoint import Endpoint
from agentrl.episode import Episode
from agentrl.errors import RunError
from agentrl.rollout.conversations import EndpointConversation, OpenConversation
from agentrl.run.display import Display
from agentrl.run.plan import Plan
from agentrl.run.statistics import failure_causes


async def play_evaluation(
    plan: Plan, model: OpenConversation, display: Display, step: int
) -> list[Episode]:
    samples = plan.recipe.eval.samples
    display.phase("Evaluating", len(plan.eval_tasks) * samples)
    groups = await plan.agent_loop(model, display.advance).play_groups(
        plan.eval_tasks, samples, step
    )
    episodes = [episode for group in groups for episode in group]
    if all(episode.failed for episode in episodes):
        raise RunError(f"Every evaluation episode failed:\n{failure_causes(episodes)}")
    if causes := failure_causes(episodes):
        display.say(f"Some evaluation episodes failed:\n{causes}", "yellow")
    return episodes


def endpoint_model(plan: Plan, url: str) -> OpenConversation:
    recipe = plan.recipe
    endpoint = Endpoint(url, recipe.model.path, recipe.eval.api_key)
    return partial(EndpointConversation, endpoint, recipe.eval.applied_to(recipe.rollout))
