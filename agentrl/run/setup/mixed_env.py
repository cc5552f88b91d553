"""An environment with all that goes with it. A mix has several, and any other recipe one."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from agentrl.advantages.credit import Estimator, recipe_estimator
from agentrl.config.playing import EnvConfig
from agentrl.config.schema import Recipe
from agentrl.env.pools import EnvPool
from agentrl.env.tasks.files import TaskTable, read_tasks
from agentrl.episode import Split
from agentrl.errors import InputError
from agentrl.redaction import note_secrets
from agentrl.rollout.agent import AgentFactory, agent_factory, refuse_async, watched
from agentrl.rollout.conversations import OpenConversation
from agentrl.rollout.games import Players, in_games
from agentrl.rollout.groups import PlayGroup, independently
from agentrl.rollout.judging.judge import Judge
from agentrl.rollout.loop import AgentLoop, Loop
from agentrl.rollout.prompts import Prompt
from agentrl.run.setup.fixed_players import LocalModel, make_players
from agentrl.run.setup.gateway_agents import GatewayAgent, gateway_agent, is_gateway_agent
from agentrl.run.setup.plugin_checks import checked_pool, construct
from agentrl.scorers.distill import HINT_VARIABLES, distill
from agentrl.scorers.users import PublicScorer, guarded, load_scorer


@dataclass(frozen=True)
class MixedEnv:
    recipe: Recipe
    """As it would be for this environment alone."""
    env: EnvConfig
    pool: EnvPool | None
    gateway_agent: GatewayAgent | None
    """In place of a pool, for an agent that plays through the gateway."""
    make_agent: AgentFactory
    judge: Judge | None
    estimator: Estimator
    scorers: list[PublicScorer]
    players: Players | None
    """If the environment has roles."""
    local_models: list[LocalModel]

    def loop(self, policy: OpenConversation, on_episode: Callable[[], None]) -> Loop:
        rest = (self.make_agent, policy, self.recipe.rollout, self.judge, on_episode)
        if self.gateway_agent is not None:
            from agentrl.rollout.gateway.loop import GatewayLoop  # aiohttp is slow to import

            return GatewayLoop(self.env, self.gateway_agent.function, *rest, self.recipe.eval)
        assert self.pool is not None
        return AgentLoop(self.env, self.pool, *rest)

    def group_player(self, loop: Loop, size: int) -> PlayGroup:
        if self.players is None:
            return independently(size)
        assert isinstance(loop, AgentLoop)
        return in_games(size, loop, self.players)

    @property
    def own_tasks(self) -> Mapping[str, TaskTable]:
        return {} if self.gateway_agent is None else self.gateway_agent.tasks

    def rows(self, split: Split, first_order: bool = False) -> TaskTable | None:
        return self.own_tasks.get(split) or read_tasks(self.recipe.tasks, split, first_order)

    def close(self) -> None:
        """End the environment's processes, if it has any."""
        if self.pool is not None:
            self.pool.close()
        if self.gateway_agent is not None:
            self.gateway_agent.close()


async def make_mixed_env(recipe: Recipe, needs_teacher: bool) -> MixedEnv:
    """It keeps no process until it plays, except that of a gateway function."""
    if recipe.env is None:
        hint = " Only `sft` reads sft.chats." if recipe.sft.chats else ""
        raise InputError(f"env.id: required, but not set.{hint}")
    checked = None if is_gateway_agent(recipe.env) else await checked_pool(recipe, needs_teacher)
    function = None if checked else await gateway_agent(recipe, needs_teacher)
    pool, roles = checked or (None, ())
    players, models = make_players(recipe, roles)
    make_agent = agent_factory(recipe.agent)
    agent = construct("agent", make_agent, recipe.env.timeout)
    if function is not None:
        refuse_async(agent, "the gateway")
    note_secrets()
    make_agent = watched(make_agent, recipe.env.timeout)
    judge = None if recipe.judge is None else Judge(recipe.judge)
    scorers = list(_scorers(recipe, estimator := recipe_estimator(recipe)))
    return MixedEnv(
        recipe, recipe.env, pool, function, make_agent, judge, estimator, scorers, players, models
    )


def _scorers(recipe: Recipe, estimator: Estimator) -> Iterator[PublicScorer]:
    if (config := recipe.distill) is not None:
        hint = None if config.hint is None else Prompt(config.hint, HINT_VARIABLES)
        is_itself = config.url is None and not config.is_held
        yield partial(distill, weight=config.weight, hint=hint, needs_hint=is_itself)
    if estimator.scorer is not None:
        names = inspect.signature(estimator.scorer).parameters
        options = {name: value for name, value in estimator.options.items() if name in names}
        yield guarded(estimator.name, estimator.scorer, options)
    if recipe.scorer is not None:
        yield load_scorer(recipe.scorer)


@contextmanager
def errors_naming(member: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if member is None:
            raise
        raise type(error)(f"In mix.{member}, {error}") from error
