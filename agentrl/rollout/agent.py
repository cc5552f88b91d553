"""What an agent is: the go-between of an environment and a chat model."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from agentrl.config.playing import AgentConfig
from agentrl.episode import Action, Ending, EpisodeError, Message, Observation
from agentrl.errors import InputError
from agentrl.plugins import check_option_names, load_plugin
from agentrl.rollout.formats.call_format import CallFormat
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.formats.family_calls import HERMES
from agentrl.rollout.formats.reply_format import Reply
from agentrl.tracebacks import raised, users_place
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import DeadlineError, call_within, run_within

T = TypeVar("T")

_MAY_BE_ASYNC, _NEVER_ASYNC = ("start", "observe", "rewrite", "act"), ("adopt", "spell")
_METHODS = _MAY_BE_ASYNC + _NEVER_ASYNC


@dataclass(frozen=True)
class Aside(Reply):
    """The policy's reply to the agent's own question. It also has the fields of a `Reply`."""

    message: Message
    """The reply as a message. In a history or a later question, it keeps the sampled tokens."""
    cut_off: bool
    """Whether a token limit ended the reply."""


ASK: ContextVar[Callable[[Sequence[Message]], Awaitable[Aside]]] = ContextVar("ask")
"""Set while an agent may ask."""


class Agent:
    """Turns observations into messages, and replies into actions. Each episode gets a new instance.

    Every method has a default. `start`, `observe`, `rewrite` and `act` may be async.
    """

    keep_reasoning: bool = True
    """Whether earlier replies stay in the context with their reasoning."""
    tools: Sequence[Mapping[str, Any]] = ()
    """JSON Schemas for the chat template to present. Set them by the end of `start`."""
    stop: Sequence[str] = ()
    """Strings that end a reply, besides those in `rollout.stop`."""
    call_format: CallFormat = HERMES
    """How the model writes tool calls. Use it in `act` and `spell`. The default is Qwen3's format.
    """

    def adopt(self, call_format: CallFormat | None) -> None:
        """Set `call_format`, before the first reply. It receives None if the format is unknown."""
        self.call_format = call_format or self.call_format

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        """Return the messages that open the chat, given `reset`'s result and the task's row."""
        return self.observe(observation, info)

    def observe(self, observation: Observation, info: Mapping[str, Any]) -> Sequence[Message]:
        """Return the messages to append for an observation. A string becomes a user message."""
        return [Message("user", observation)] if isinstance(observation, str) else observation

    def rewrite(
        self, history: Sequence[Message]
    ) -> Sequence[Message] | Awaitable[Sequence[Message] | None] | None:
        """Return the messages that replace `history`, or None to keep it. Called before each reply.

        `history` holds every message so far, including the latest observation. A reply keeps its
        sampled tokens as long as its `Message` object stays in the history.
        """
        return None

    def act(self, reply: Reply) -> Action:
        """Return the action for the environment. By default it is the reply without reasoning."""
        return Action(reply.answer)

    def spell(self, action: Action) -> str:
        """Return the reply that `act` would turn into this action. SFT trains on that text."""
        return str(action)

    async def ask(self, messages: Sequence[Message]) -> Aside:
        """Return the policy's reply to `messages`, which must not end with an assistant message.

        Call it from `start`, `observe` or `rewrite`. The reply is trained as a turn, and the
        history does not change.
        """
        if (ask := ASK.get(None)) is None:
            raise InputError(
                "An agent can ask the policy only in start, observe and rewrite, as it plays."
            )
        return await ask(messages)


async def result_of(called: T | Awaitable[T]) -> T:
    """Of a method that may be async."""
    return cast(T, await called if inspect.isawaitable(called) else called)


def refuse_async(agent: Agent, where: str) -> None:
    for name in _MAY_BE_ASYNC:
        if inspect.iscoroutinefunction(getattr(agent, name)):
            raise InputError(f"agent.id: its {name} is async, which {where} cannot wait for.")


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
        with self._failing_the_episode(name, is_async=False):
            result = call_within(self._timeout, lambda: method(*arguments))
        return self._awaited(name, result) if inspect.isawaitable(result) else result

    async def _awaited(self, name: str, result: Awaitable[Any]) -> Any:
        with self._failing_the_episode(name, is_async=True):
            return await run_within(self._timeout, lambda: result)

    @contextmanager
    def _failing_the_episode(self, name: str, is_async: bool) -> Iterator[None]:
        try:
            yield
            return
        except (InputError, KeyboardInterrupt):
            raise
        except (Overdue, DeadlineError) as overdue:
            where = "".join(getattr(overdue, "__notes__", ())) or users_place(overdue.frames)
            problem = f"The agent's {name} took over env.timeout ({self._timeout:g} s){where}"
        except BaseException as error:
            if is_async and _is_not_the_agents(error):
                raise
            problem = f"The agent {raised(error)}"
        raise EpisodeError(Ending.AGENT_ERROR, problem)


def _is_not_the_agents(error: BaseException) -> bool:
    """It came from `ask`, or the episode is being cancelled."""
    if isinstance(error, asyncio.CancelledError):
        return (task := asyncio.current_task()) is not None and task.cancelling() > 0
    return isinstance(error, EpisodeError | ContextFullError | GeneratorExit)


def watched(make: AgentFactory, timeout: float) -> AgentFactory:
    return lambda: cast(Agent, _Watched(make, timeout))


def agent_factory(config: AgentConfig) -> AgentFactory:
    agent_class = load_plugin("agent.id", config.id, "agentrl.agents")
    if inspect.iscoroutinefunction(agent_class):
        raise InputError("agent.id: a function that plays whole episodes goes in env.id.")
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise InputError(f"agent.id: {config.id} is not a subclass of agentrl.Agent.")
    for name in _NEVER_ASYNC:
        if inspect.iscoroutinefunction(getattr(agent_class, name)):
            raise InputError(f"agent.id: the {name} of {config.id} cannot be async.")
    check_option_names("agent.options", config.id, agent_class, config.options)
    return lambda: agent_class(**copy.deepcopy(config.options))
