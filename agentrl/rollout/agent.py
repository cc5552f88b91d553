"""What an agent is: the go-between of an environment and a chat model."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from agentrl.config.playing import AgentConfig
from agentrl.env.worker_main import raised, users_place
from agentrl.episode import Action, Ending, EpisodeError, Message, Observation
from agentrl.errors import InputError
from agentrl.plugins import check_option_names, load_plugin
from agentrl.rollout.call_format import CallFormat
from agentrl.rollout.family_calls import HERMES
from agentrl.rollout.reply_format import Reply
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import call_within

_METHODS = ("adopt", "start", "observe", "rewrite", "act", "spell")


class Agent:
    """Turns observations into messages and replies into actions. Each episode gets its own."""

    keep_reasoning: bool = True
    """Whether earlier replies stay in the context with their reasoning."""
    tools: Sequence[Mapping[str, Any]] = ()
    """JSON Schemas for the chat template to present. Set them by the end of `start`."""
    stop: Sequence[str] = ()
    """Strings that end a reply, besides those in `rollout.stop`."""
    call_format: CallFormat = HERMES
    """The model's way to write tool calls, for `act` and `spell`. Hermes's without a template."""

    def adopt(self, call_format: CallFormat | None) -> None:
        """Called before the first reply. None if the chat template's format is not a known one."""
        self.call_format = call_format or self.call_format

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


class _Watched:
    """Stands for an agent, whose calls then fail their own episode at most."""

    def __init__(self, make: AgentFactory, timeout: float) -> None:
        self._timeout = timeout
        self._agent = self._call("__init__", make)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._agent, name)
        return partial(self._call, name, found) if name in _METHODS else found

    def _call(self, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call_within(self._timeout, lambda: method(*arguments))
        except (InputError, KeyboardInterrupt):
            raise
        except Overdue as overdue:
            where = "".join(getattr(overdue, "__notes__", ())) or users_place(overdue.frames)
            problem = f"The agent's {name} took over env.timeout ({self._timeout:g} s){where}"
        except BaseException as error:
            problem = f"The agent {raised(error)}"
        raise EpisodeError(Ending.AGENT_ERROR, problem)


def watched(make: AgentFactory, timeout: float) -> AgentFactory:
    return lambda: cast(Agent, _Watched(make, timeout))


def agent_factory(config: AgentConfig) -> AgentFactory:
    agent_class = load_plugin("agent.id", config.id, "agentrl.agents")
    if inspect.iscoroutinefunction(agent_class):
        raise InputError("agent.id: a function that plays whole episodes goes in env.id.")
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise InputError(f"agent.id: {config.id} is not a subclass of agentrl.Agent.")
    check_option_names("agent.options", config.id, agent_class, config.options)
    return lambda: agent_class(**copy.deepcopy(config.options))
