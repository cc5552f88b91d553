"""Chats from a file, as episodes: the agent shows and spells them just as it would in play."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from agentrl.engines.protocol import Completion
from agentrl.env.outcomes import ContractError, as_message
from agentrl.env.tasks.source import Task
from agentrl.episode import (
    Action,
    Ending,
    Episode,
    EpisodeError,
    Message,
    Observation,
    ToolCall,
    Turn,
)
from agentrl.errors import InputError
from agentrl.rollout.agent import Agent, AgentFactory
from agentrl.rollout.conversations import Move, with_its_reply
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.formats.reply_format import THINK_TAGS
from agentrl.rollout.loop import add_turn
from agentrl.rollout.sft.chat_files import Chats, report_unusable
from agentrl.rollout.sft.chat_rows import Chat
from agentrl.rollout.transcript import Transcript

_log = logging.getLogger(__name__)


class WrittenChats:
    """Plays a task by writing out the chat on its line."""

    def __init__(
        self,
        chats: Chats,
        format: ChatFormat,
        make_agent: AgentFactory,
        max_context: int,
        may_skip: bool,
    ) -> None:
        self._chats, self._files, self._limit = chats.by_place, chats.files, max_context
        self._format, self._make_agent = format, make_agent
        self._unusable: dict[tuple[str, int], str] = {}
        shortened = []
        for place, chat in self._chats.items():  # so that a bad one stops the run now, not hours in
            try:
                if _loses_text(chat, self._turns(*place)):
                    shortened.append(place)
            except InputError as error:
                self._unusable[place] = str(error)
        report_unusable(
            list(self._unusable.values()), may_skip and len(self._unusable) < len(chats)
        )
        if shortened:
            _log.warning(
                "%d chats, such as %s, line %d, have text beside a tool call. This chat template "
                "has no place for it, so only the call is trained. agent.id=react trains both.",
                len(shortened),
                *shortened[0],
            )

    async def play(self, task: Task, index: int, step: int) -> Episode:
        assert task.row is not None
        place = self._files[task.row.get("file", 0)], task.row["line"]
        return Episode(
            env_id=None,
            task=task.row,
            seed=task.seed,
            split="train",
            step=step,
            group=task.number,
            tools=self._chats[place].tools,
            turns=[] if place in self._unusable else self._turns(*place),
            ending=Ending.AGENT_ERROR if place in self._unusable else Ending.TERMINATED,
            error=self._unusable.get(place),
        )

    def _turns(self, file: str, line: int) -> list[Turn]:
        place = f"{file}, line {line}"
        try:
            turns = written_turns(self._chats[file, line], self._format, self._make_agent)
        except (InputError, EpisodeError, ContractError, ContextFullError) as error:
            raise InputError(f"{place}: {error}") from error
        tokens = max(turn.context_length + len(turn.sampled_ids) for turn in turns)
        if tokens > self._limit:
            raise InputError(f"{place}: {tokens} tokens, past rollout.max_context ({self._limit}).")
        return turns


def written_turns(chat: Chat, format: ChatFormat, make_agent: AgentFactory) -> list[Turn]:
    """A turn for each assistant message, by the AgentLoop's steps."""
    agent, turns, seen = make_agent(), list[Turn](), list[Message]()
    reader = make_agent()  # another, since an agent numbers the calls that it reads
    for each in (agent, reader):
        each.adopt(format.call_format)
    call_ids: dict[str | None, str] = {}  # the agent's, by the file's
    for message, weight in zip(chat.messages, chat.weights, strict=True):
        if message.role != "assistant":
            own_id = call_ids.get(message.tool_call_id, message.tool_call_id)
            if message.role == "tool" and turns and message.tool_call_id not in call_ids:
                by_place = turns[-1].action.tool_calls[len(seen) :]
                own_id = by_place[0].id if by_place else own_id
            seen.append(replace(message, tool_call_id=own_id))
            continue
        if not turns:
            info = {"tools": chat.tools} if chat.tools else {}
            opening = _without_the_agents_own(seen, info, chat, make_agent)
            shown = agent.start(_observation(opening), info, chat.task)
            transcript = Transcript(format, agent.keep_reasoning, agent.tools)
        else:
            shown = agent.observe(_observation(seen), {})
        transcript.messages += map(as_message, shown)
        if (rewritten := agent.rewrite(tuple(transcript.messages))) is not None:
            transcript.rewrite(cast(Sequence[Message], rewritten))  # async agents are refused

        text = _spelled(message, agent, reader) if chat.uses_tools else message.content
        context = transcript.context()
        ids = format.written_reply(text, context.ids)
        reply = transcript.add_reply(context, ids)
        action = with_its_reply(agent.act(reply), reply, len(ids))
        if message.tool_calls and _gist(action.tool_calls) != _gist(message.tool_calls):
            raise InputError(
                "the agent does not read these tool calls back. Set agent.id to react."
            )
        call_ids = {a.id: b.id for a, b in zip(message.tool_calls, action.tool_calls, strict=False)}
        turn = add_turn(turns, Move(context, Completion(ids, [], "stop", []), reply, action), seen)
        if weight != 1:
            turn.columns["weight"] = [weight] * len(ids)
        seen = []
    return turns


def _loses_text(chat: Chat, turns: Sequence[Turn]) -> bool:
    replies = (message for message in chat.messages if message.role == "assistant")
    return any(
        given.tool_calls and THINK_TAGS.parse(given.content).answer.strip() not in turn.reply
        for given, turn in zip(replies, turns, strict=True)
    )


def _observation(seen: list[Message]) -> Observation:
    """A user's message on its own is text, as most environments would give it."""
    return seen[0].content if [message.role for message in seen] == ["user"] else seen


def _without_the_agents_own(
    opening: list[Message], info: dict[str, Any], chat: Chat, make_agent: AgentFactory
) -> list[Message]:
    """A system message that the agent adds anyway is shown once."""
    if len(opening) > 1 and opening[0].role == "system":
        shown = make_agent().start(_observation(opening[1:]), info, chat.task)
        first = as_message(shown[0])
        if first.role == "system" and f"\n\n{first.content}".endswith(f"\n\n{opening[0].content}"):
            return opening[1:]
    return opening


def _spelled(message: Message, agent: Agent, reader: Agent) -> str:
    written = THINK_TAGS.parse(message.content, agent.call_format)
    if not message.tool_calls:
        read = reader.act(written)
        if read.tool_calls or read.strip() != written.answer.strip():  # it is spelled already
            return message.content
    reasoning = message.content.removesuffix(written.answer)
    return reasoning + agent.spell(Action(written.answer, message.tool_calls))


def _gist(calls: Sequence[ToolCall]) -> list[object]:
    """Some formats write 2 and "2" alike."""
    return [
        (c.name, {k: v if isinstance(v, str) else json.dumps(v) for k, v in c.arguments.items()})
        for c in calls
    ]
