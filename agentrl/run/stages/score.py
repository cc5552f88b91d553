"""Stage 2: what credit needs from models. The scorers themselves are in `agentrl/scorers`."""

from collections.abc import Iterator
from functools import cache, partial

from agentrl.config.scoring import POLICY, REFERENCE, ScoringModel
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.episode import Group, played
from agentrl.errors import InputError
from agentrl.rollout.agent import Agent
from agentrl.run.runtime import Runtime
from agentrl.run.setup.mixed_env import MixedEnv
from agentrl.run.setup.run_setup import RunSetup
from agentrl.scorers.models import RunModels, Scorer
from agentrl.scorers.reference_kl import score_kl
from agentrl.scorers.values import score_values


async def score(runtime: Runtime, groups: list[Group]) -> dict[str, int]:
    """Returns counts for the step's metrics."""
    setup, counts = runtime.setup, dict[str, int]()
    for name, member in setup.members.items() if setup.command == "train" else ():
        own, models = [g for g in groups if g[0].member == name], _models(runtime, member)
        for scorer in _scorers(setup, member) if own else ():
            runtime.display.phase("Scoring")
            await scorer(own, models)
            counts["scorer/tokens"] = counts.get("scorer/tokens", 0) + models.take_tokens()
    for episode in played(groups):
        episode.is_scored = True
    return counts


async def check_served_models(runtime: Runtime) -> None:
    """Ids must mean there what they mean here."""
    ids = list(range(len(runtime.files.tokenizer)))
    for key, model in runtime.setup.recipe.all_scoring_models().items():
        if isinstance(endpoint := _source(model), Endpoint):
            try:
                theirs = await endpoint.decode(ids)
            except EndpointError as error:
                raise InputError(f"{key}.url: {error}") from error
            # Tokenizers differ in how they tidy spaces.
            if "".join(theirs.split()) != "".join(runtime.chat.decode(ids).split()):
                raise InputError(
                    f"{key}.model: {model.model} has another vocabulary than the policy."
                )


def _scorers(setup: RunSetup, member: MixedEnv) -> Iterator[Scorer]:
    if setup.has_kl_in_reward:
        recipe = setup.recipe
        yield partial(score_kl, form=recipe.loss.kl_form, temperature=recipe.rollout.temperature)
    if setup.has_critic:
        yield score_values
    yield from member.scorers


def _models(runtime: Runtime, member: MixedEnv) -> RunModels:
    assert runtime.trainers is not None

    @cache
    def agent() -> Agent:
        (made := member.make_agent()).adopt(runtime.chat.call_format)
        return made

    own = [POLICY, *[REFERENCE] * bool(member.recipe.loss.kl)]
    others = {name: _source(model) for name, model in member.recipe.scoring_models().items()}
    return RunModels(
        runtime.trainers,
        runtime.compute,
        runtime.chat,
        lambda action: agent().spell(action),
        {name: name for name in own} | others,
        runtime.max_context,
    )


def _source(model: ScoringModel) -> str | Endpoint:
    return model.model if model.url is None else Endpoint(model.url, model.model, model.api_key)
