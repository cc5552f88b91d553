"""An environment set up for `check-env` or `play`: all of a recipe but the model."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from agentrl.config.loading import load_recipe, shipped_recipes
from agentrl.config.playing import AgentConfig, EnvConfig
from agentrl.config.schema import Recipe
from agentrl.env.outcomes import Outcome
from agentrl.env.pools import EnvPool
from agentrl.env.running import RunningEnv
from agentrl.env.tasks.source import TaskStream
from agentrl.plugins import forget_edited_plugins
from agentrl.rollout.agent import AgentFactory, agent_factory
from agentrl.rollout.games import Players
from agentrl.rollout.judging.judge import Judge
from agentrl.rollout.prompts import PROMPT_FILES
from agentrl.run.setup.fixed_players import LocalModel
from agentrl.run.setup.mixed_env import MixedEnv, errors_naming, make_mixed_env

_NO_MODEL = {"path": "none"}


@dataclass(frozen=True)
class EnvSetup:
    name: str
    recipe: Recipe
    env: EnvConfig
    pool: EnvPool
    make_agent: AgentFactory
    judge: Judge | None
    tasks: TaskStream
    may_choose_agent: bool
    is_function: bool
    """Whether it plays through the gateway."""
    players: Players | None
    local_models: list[LocalModel]

    @asynccontextmanager
    async def instance(self) -> AsyncIterator[RunningEnv]:
        async with self.pool.acquire() as handle, RunningEnv(self.env, handle) as env:
            yield env

    def close(self) -> None:
        self.pool.close()

    def suited_to(self, opening: Outcome) -> "EnvSetup":
        """The default agent refuses tools, so one that takes them stands in for it."""
        if self.may_choose_agent and opening.info.get("tools"):
            return replace(self, make_agent=agent_factory(AgentConfig(id="react")))
        return self


async def make_env_setups(env: Any, overrides: Mapping[str, Any]) -> list[EnvSetup]:
    """`env` is what `env.id` takes, or a recipe. A mix gives a setup for each member."""
    name = os.fspath(env) if isinstance(env, str | os.PathLike) else ""
    is_recipe = name.endswith((".yaml", ".yml")) or name in shipped_recipes()
    source = name if is_recipe else {"model": _NO_MODEL, "env": {"id": env}}
    agent_is_open = not is_recipe and all(key.partition(".")[0] != "agent" for key in overrides)
    forget_edited_plugins()
    PROMPT_FILES.clear()
    setups = []
    for member, recipe in load_recipe(source, overrides).members().items():
        with errors_naming(member):
            own = await make_mixed_env(recipe, needs_teacher=False)
            rows = own.rows("train") or own.own_tasks.get("eval")
            tasks = TaskStream(rows, recipe.run.seed, epochs=None)
        label = getattr(env, "__name__", own.env.id) if member is None else f"mix.{member}"
        setups.append(
            EnvSetup(
                label,
                recipe,
                own.env,
                _pool(own),
                own.make_agent,
                own.judge,
                tasks,
                agent_is_open,
                is_function=own.gateway_agent is not None,
                players=own.players,
                local_models=own.local_models,
            )
        )
    return setups


def _pool(mixed: MixedEnv) -> EnvPool:
    if mixed.gateway_agent is not None:
        from agentrl.authoring.function_env import FunctionPool  # aiohttp is slow to import

        return FunctionPool(mixed.env, mixed.gateway_agent, mixed.recipe.rollout)
    assert mixed.pool is not None
    return mixed.pool
