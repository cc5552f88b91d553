"""From a recipe's `env.players` and opponents to the players themselves."""

import inspect
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from agentrl.config.playing import AgentConfig, EnvConfig, PlayerConfig, RolloutConfig
from agentrl.config.schema import Recipe
from agentrl.config.training import ModelConfig
from agentrl.engines.endpoint import Endpoint
from agentrl.engines.protocol import Sampling
from agentrl.env.running import RunningEnv
from agentrl.episode import Episode
from agentrl.errors import InputError, suggest
from agentrl.plugins import load_plugin
from agentrl.rollout.agent import Agent, agent_factory, watched
from agentrl.rollout.conversations import (
    Conversation,
    OpenConversation,
    TokenConversation,
    TokenSetup,
)
from agentrl.rollout.games import Players
from agentrl.rollout.players import Player, function_player, model_player, teacher_player
from agentrl.rollout.policies import ModelPolicy
from agentrl.rollout.served import EndpointConversation
from agentrl.run.setup.plugin_checks import construct

if TYPE_CHECKING:
    from agentrl.model.devices.compute import ComputeThread


@dataclass
class LocalModel:
    """A fixed player's, which opens conversations while `loaded` holds it."""

    key: str
    config: ModelConfig
    recipe: Recipe
    limits: RolloutConfig
    tokens: TokenSetup | None = None

    def __call__(self, episode: Episode, agent: Agent, env: RunningEnv | None) -> Conversation:
        assert self.tokens is not None
        return TokenConversation(self.tokens, episode, agent, env)


def make_players(recipe: Recipe, roles: tuple[str, ...]) -> tuple[Players | None, list[LocalModel]]:
    """None for an environment without roles. It loads no model."""
    env, models = recipe.env, list[LocalModel]()
    assert env is not None
    _refuse_misfits(env, roles)
    if not roles:
        return None, []
    made = {key: _player(f"env.{key}", of, recipe, models) for key, of in env.fixed_players.items()}
    players, opponent = (
        {role: made[f"players.{role}"] for role in env.players},
        made.get("opponent"),
    )
    opponents = made.get("eval_opponent", opponent)
    return Players(roles, players, {"train": opponent, "eval": opponents}), models


def _refuse_misfits(env: EnvConfig, roles: tuple[str, ...]) -> None:
    for key in env.fixed_players:
        if not roles:
            raise InputError(f"env.{key}: {env.id} has no `turn_roles`, so the policy is alone.")
        if "." not in key and len(set(roles) - set(env.players)) == 1:
            raise InputError(f"env.{key} has no role to play: env.players has all but one.")
    for role in (role for role in env.players if role not in roles):
        raise InputError(f"env.players.{role}: {env.id} has no such role. {suggest(role, roles)}")
    if roles and len(env.players) == len(roles):
        raise InputError("env.players leaves no role for the policy.")


def _player(key: str, config: PlayerConfig, recipe: Recipe, models: list[LocalModel]) -> Player:
    assert recipe.env is not None
    if config.skill is not None:
        return teacher_player(config.skill)
    if config.function is not None:
        function = load_plugin(f"{key}.function", config.function, "agentrl.players")
        try:
            inspect.signature(function).bind("messages", "info", "rng")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{key}.function is called as (messages, info, rng): {error}."
            ) from error
        return function_player(function, recipe.env.timeout)
    assert config.model is not None
    # An opponent sits where the policy could, so it is prompted and stopped in the same way.
    is_opponent = not key.startswith("env.players.")
    try:
        make_agent = agent_factory(config.agent or (recipe.agent if is_opponent else AgentConfig()))
        construct("agent", make_agent, recipe.env.timeout)
    except InputError as error:
        raise InputError(f"{key}.{error}") from error
    limits = RolloutConfig(
        max_turn_tokens=config.max_turn_tokens or recipe.rollout.max_turn_tokens,
        stop=recipe.rollout.stop if is_opponent else [],
    )
    if config.temperature is not None:
        limits = limits.model_copy(update={"temperature": config.temperature})
    conversations: OpenConversation
    if config.url is None:
        files = ModelConfig(path=config.model, hub=recipe.model.hub)
        models.append(conversations := LocalModel(key, files, recipe, limits))
    else:
        endpoint = Endpoint(config.url, config.model, config.api_key)
        conversations = partial(EndpointConversation, endpoint, limits)
    return model_player(watched(make_agent, recipe.env.timeout), conversations)


@asynccontextmanager
async def loaded(
    models: Iterable[LocalModel], compute: "ComputeThread | None" = None
) -> AsyncIterator[None]:
    """`compute` is the run's, if it has one. Without a model to load, this needs no torch."""
    async with AsyncExitStack() as stack:
        for model in models:
            from agentrl.model.devices.compute import ComputeThread
            from agentrl.run.setup.fixed_engine import fixed_engine

            compute = compute or stack.enter_context(ComputeThread())
            try:
                engine, chat, context = await compute.run(
                    fixed_engine, model.config, model.recipe, compute
                )
            except InputError as error:
                problem = str(error).removeprefix("model.path: ")
                raise InputError(f"{model.key}.model: {problem}") from error
            await stack.enter_async_context(aclosing(engine))
            sampling = replace(Sampling.of(model.limits), stop_ids=chat.stop_ids)
            model.tokens = TokenSetup(chat, ModelPolicy(engine, sampling), model.limits, context)
            stack.callback(setattr, model, "tokens", None)  # which frees the weights
        yield
