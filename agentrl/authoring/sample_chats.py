"""Chats of an environment and its agent, played without a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.stalls import StallWatch
from agentrl.authoring.traces import Trace, Tracer
from agentrl.env.outcomes import as_message
from agentrl.episode import EpisodeError, Message
from agentrl.errors import InputError
from agentrl.rollout.agent import ASK, Aside, result_of
from agentrl.rollout.formats.chat_format import Tools

_TASKS = 100
_ENOUGH_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Tools

    @property
    def has_tools(self) -> bool:
        """Whether the chat template must present tools, calls or their results."""
        return bool(self.tools) or any(m.role == "tool" or m.tool_calls for m in self.messages)


async def sample_chats(setup: EnvSetup) -> list[Chat]:
    """The teacher plays at its best and its worst, or else actions are made up."""
    tracer, tasks = Tracer(replace(setup, judge=None), StallWatch()), setup.tasks.peek(_TASKS)
    has_teacher = (await tracer.follow_teacher(tasks[0])).error is None
    chats, characters = list[Chat](), 0
    for task, n in product(tasks, (0, 1)):
        trace = await (tracer.follow_teacher(task, n) if has_teacher else tracer.guess(task, n))
        try:
            chats.append(await _chat(setup, trace))
        except EpisodeError as error:
            raise InputError(f"{error}\n`agentrl check-env` says how to mend it.") from error
        characters += sum(len(message.content) for message in chats[-1].messages)
        if characters > _ENOUGH_CHARACTERS:
            break
    return chats


async def _chat(setup: EnvSetup, trace: Trace) -> Chat:
    if trace.error is not None:
        raise trace.error
    opening = trace.seen[0]
    agent = setup.suited_to(opening).make_agent()
    shown = {name: value for name, value in opening.info.items() if name != "gold_reply"}
    messages = list[Message]()

    async def ask(chat: Sequence[Message]) -> Aside:
        """The question's words belong in the vocabulary. There is no policy to answer it yet."""
        messages.extend(chat[-1:])
        return Aside("", "", Message("assistant", ""), cut_off=False)

    token = ASK.set(ask)
    try:
        said = await result_of(agent.start(opening.observation, shown, trace.task.row))
        messages += map(as_message, said)
        for action, seen in zip(trace.actions, trace.seen[1:], strict=False):
            messages.append(Message("assistant", agent.spell(action)))
            said = await result_of(agent.observe(seen.observation, seen.info))
            messages += map(as_message, said)
    finally:
        ASK.reset(token)
    return Chat(messages, agent.tools)
