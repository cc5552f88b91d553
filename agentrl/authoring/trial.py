"""An environment set up for `check-env` or `play`: all of a recipe but the model."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from agentrl.config.loading import load_recipe, shipped_recipes
from agentrl.config.playing import AgentConfig, EnvConfig
from agentrl.config.schema import Recipe
from agentrl.env.hosts import Host
from agentrl.env.outcomes import Outcome
from agentrl.env.running import RunningEnv
from agentrl.env.task_files import read_tasks
from agentrl.env.tasks import TaskStream
from agentrl.episode import EpisodeError
from agentrl.errors import InputError
from agentrl.rollout.agent import AgentFactory, agent_factory
from agentrl.run.plugin_checks import agent_function, checked_host, construct

_NO_MODEL = {"path": "none"}


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    env: EnvConfig
    host: Host
    make_agent: AgentFactory
    tasks: TaskStream
    may_choose_agent: bool

    @asynccontextmanager
    async def instance(self) -> AsyncIterator[RunningEnv]:
        async with self.host.seat() as seat:
            env = RunningEnv(self.env, seat)
            try:
                yield env
            except BaseException:
                with suppress(EpisodeError):  # the first failure says more
                    await env.close()
                raise
            await env.close()

    def suited_to(self, opening: Outcome) -> "Trial":
        """The default agent refuses tools, so one that takes them stands in for it."""
        if self.may_choose_agent and opening.info.get("tools"):
            return replace(self, make_agent=agent_factory(AgentConfig(id="react")))
        return self


@asynccontextmanager
async def open_trial(name: str, overrides: Mapping[str, Any]) -> AsyncIterator[Trial]:
    """`name` is what `env.id` takes, or a recipe."""
    is_recipe = name.endswith((".yaml", ".yml")) or name in shipped_recipes()
    recipe = load_recipe(
        name if is_recipe else {"model": _NO_MODEL, "env": {"id": name}}, overrides
    )
    if recipe.env is None:
        raise InputError("env.id: required, but not set.")
    if agent_function(recipe, needs_teacher=False) is not None:
        raise InputError(
            f"{recipe.env.id} is a function, which needs a model. Try it with `agentrl eval`."
        )
    host = await checked_host(recipe, needs_teacher=False)
    assert host is not None
    with closing(host):
        make_agent = agent_factory(recipe.agent)
        construct("agent", make_agent)
        tasks = TaskStream(read_tasks(recipe.tasks, "train"), recipe.run.seed, epochs=None)
        unset = not is_recipe and not any(key.partition(".")[0] == "agent" for key in overrides)
        yield Trial(recipe, recipe.env, host, make_agent, tasks, may_choose_agent=unset)
