"""Chats from a file, as episodes: SFT sees them in just the contexts that play would give."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from agentrl.engines.protocol import Completion
from agentrl.env.outcomes import ContractError, as_message, valid_unicode
from agentrl.env.task_formats import given_rows
from agentrl.env.tasks import Task
from agentrl.episode import Action, Episode, Message, Turn
from agentrl.errors import InputError
from agentrl.objects import is_object_name
from agentrl.rollout.chat_format import ChatFormat
from agentrl.rollout.conversations import Move
from agentrl.rollout.loop import add_turn
from agentrl.rollout.reply_format import THINK_TAGS
from agentrl.rollout.transcript import Transcript
from agentrl.textfiles import read_json_lines


def read_chats(path: str) -> dict[int, list[Message]]:
    """Each chat, by its line."""
    chats = {}
    for line, row in (
        given_rows("sft.chats", path) if is_object_name(path) else read_json_lines(path)
    ):
        try:
            if not isinstance(row.get("messages"), list):
                raise ContractError('a chat must be {"messages": [...]}', row)
            chats[line] = [_written_message(message) for message in row["messages"]]
            roles = [message.role for message in chats[line]]
            if "assistant" not in roles or roles[0] == "assistant":
                raise ContractError("a chat needs a prompt and then an assistant message", roles)
        except ContractError as error:
            raise InputError(f"{path}, line {line}: {error}.") from error
    return chats


def _written_message(fields: Any) -> Message:
    message = as_message(fields)
    if fields.get("weight", 1) != 1:
        raise ContractError(
            "every assistant message is trained, so a weight must be 1", fields["weight"]
        )
    if message.tool_calls:
        raise ContractError("a chat for SFT cannot carry tool_calls", fields["tool_calls"])
    text = THINK_TAGS.render(message.content, fields.get("reasoning_content"))
    return replace(message, content=valid_unicode(text))


class WrittenChats:
    """Plays a task by writing out the chat on its line."""

    def __init__(
        self,
        path: str,
        chats: dict[int, list[Message]],
        chat: ChatFormat,
        keep_reasoning: bool,
        max_context: int,
    ) -> None:
        self._path, self._chats, self._limit = path, chats, max_context
        self._written = partial(written_turns, chat=chat, keep_reasoning=keep_reasoning)
        for line in chats:  # so that a bad chat stops the run now, not hours in
            self._turns(line)

    async def play(self, task: Task, index: int, step: int) -> Episode:
        assert task.row is not None
        return Episode(
            env_id=None,
            task=task.row,
            seed=task.seed,
            split="train",
            step=step,
            group=task.number,
            turns=self._turns(task.row["line"]),
        )

    def _turns(self, line: int) -> list[Turn]:
        place = f"{self._path}, line {line}"
        try:
            turns = self._written(self._chats[line])
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        tokens = max(turn.context_length + len(turn.sampled_ids) for turn in turns)
        if tokens > self._limit:
            raise InputError(f"{place}: {tokens} tokens, past rollout.max_context ({self._limit}).")
        return turns


def written_turns(
    messages: Sequence[Message], chat: ChatFormat, keep_reasoning: bool
) -> list[Turn]:
    """A turn for each assistant message."""
    transcript = Transcript(chat, keep_reasoning)
    turns: list[Turn] = []
    observed: list[Message] = []
    for message in messages:
        if message.role != "assistant":
            observed.append(message)
            continue
        transcript.messages += observed
        context, ids = transcript.context(), chat.written_reply(message.content)
        reply = transcript.add_reply(context, ids)
        move = Move(context, Completion(ids, [], "stop", []), reply, Action(reply.answer))
        add_turn(turns, move, observed)
        observed = []
    return turns
