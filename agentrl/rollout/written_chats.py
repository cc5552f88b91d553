"""Chats from a file, as episodes: SFT sees them in just the contexts that play would give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from agentrl.env.outcomes import ContractError, as_message, valid_unicode
from agentrl.episode import Action, Message, Turn
from agentrl.errors import InputError
from agentrl.rollout.chat_format import ChatFormat
from agentrl.rollout.reasoning import with_reasoning
from agentrl.rollout.transcript import Transcript
from agentrl.textfiles import read_json_lines


def read_chats(path: str) -> dict[int, list[Message]]:
    """Each chat, by its line."""
    chats = {}
    for line, row in read_json_lines(path):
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
    text = with_reasoning(message.content, fields.get("reasoning_content"))
    return replace(message, content=valid_unicode(text))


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
        turn = Turn(
            observation=observed,
            kept=context.kept,
            added_ids=context.ids[context.kept :],
            sampled_ids=ids,
            logprobs=[],
            versions=[],
            finish_reason="stop",
            reply=reply.text,
            action=Action(reply.answer),
            previous=turns[-1] if turns else None,
        )
        turns.append(turn)
        observed = []
    return turns
