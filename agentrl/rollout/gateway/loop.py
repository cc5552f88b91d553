"""Episodes that the user's own function plays, by calling the gateway."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agentrl.config.playing import EnvConfig, EvalConfig, RolloutConfig
from agentrl.env.registry import AgentFunction
from agentrl.env.tasks.source import Task
from agentrl.episode import Ending, Episode, EpisodeError
from agentrl.errors import describe
from agentrl.rollout.agent import AgentFactory
from agentrl.rollout.conversations import OpenConversation
from agentrl.rollout.gateway.chats import Chats
from agentrl.rollout.gateway.runner import BlockedError, FunctionRunner
from agentrl.rollout.gateway.sampled_calls import SampledCalls
from agentrl.rollout.gateway.server import Server
from agentrl.rollout.judging.judge import Judge
from agentrl.rollout.loop import fail, new_episode


@dataclass(frozen=True)
class GatewayLoop:
    env_config: EnvConfig
    function: AgentFunction
    make_agent: AgentFactory
    """The recipe's agent gives tool calls their form in the model's text."""
    open_conversation: OpenConversation
    limits: RolloutConfig
    judge: Judge | None = None
    on_episode: Callable[[], None] = lambda: None
    evaluation: EvalConfig = field(default_factory=EvalConfig)
    server: Server = field(default_factory=Server)

    async def play(self, task: Task, index: int, step: int) -> Episode:
        try:
            return await self._play(task, index, step, self.env_config.runs_in == "thread")
        except BlockedError:  # by any one of the episodes, which now shows
            return await self._play(task, index, step, alone=True)

    async def _play(self, task: Task, index: int, step: int, alone: bool) -> Episode:
        episode = new_episode(self.env_config, task, index, step)
        chats = Chats(episode, self.make_agent, self.open_conversation)
        calls = SampledCalls(episode, chats, self.limits, self.evaluation)
        try:
            runner = FunctionRunner(self.env_config, self.function, self.server)
            await runner.play(episode, task, calls, alone)
            if self.judge is not None:
                await self.judge.add_reward(episode)
        except EpisodeError as error:
            fail(episode, error.ending, str(error), error.provoked)
        except OSError as error:  # such as running out of sockets
            fail(episode, Ending.ENGINE_ERROR, f"The gateway: {describe(error)}")
        self.on_episode()
        return episode
