"""What an agent is: the go-between of an environment and a chat model."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl.config.playing import AgentConfig
from agentrl.episode import Action, Message, Observation
from agentrl.errors import InputError
from agentrl.plugins import check_option_names, load_plugin
from agentrl.rollout.reply_format import Reply


class Agent:
    """Turns observations into messages and replies into actions. Each episode gets its own."""

    keep_reasoning: bool = True
    """Whether earlier replies stay in the context with their reasoning."""
    tools: Sequence[Mapping[str, Any]] = ()
    """JSON Schemas for the chat template to present. Set them by the end of `start`."""
    stop: Sequence[str] = ()
    """Strings that end a reply, besides those in `rollout.stop`."""
    call_tag: str | None = None
    """What marks a tool call for `act`. A chat template that asks for another form is refused."""

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        """The messages that open the chat."""
        return self.observe(observation, info)

    def observe(self, observation: Observation, info: Mapping[str, Any]) -> Sequence[Message]:
        """The messages that an observation adds."""
        return [Message("user", observation)] if isinstance(observation, str) else observation

    def rewrite(self, history: Sequence[Message]) -> Sequence[Message] | None:
        """Called before each reply: a new history, or None to leave it as it is.

        A reply keeps its sampled tokens as long as its `Message` object stays in the history.
        """
        return None

    def act(self, reply: Reply) -> Action:
        return Action(reply.answer)

    def spell(self, action: Action) -> str:
        """The reverse of `act`: the reply that makes a teacher's action."""
        return str(action)


AgentFactory = Callable[[], Agent]


def agent_factory(config: AgentConfig) -> AgentFactory:
    agent_class = load_plugin("agent.id", config.id, "agentrl.agents")
    if inspect.iscoroutinefunction(agent_class):
        raise InputError("agent.id: a function that plays whole episodes goes in env.id.")
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise InputError(f"agent.id: {config.id} is not a subclass of agentrl.Agent.")
    check_option_names("agent.options", config.id, agent_class, config.options)
    return lambda: agent_class(**copy.deepcopy(config.options))
