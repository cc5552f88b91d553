"""A row of an SFT file as a chat: OpenAI's form, ShareGPT, Alpaca, or prompt and completion."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from agentrl.env.outcomes import ContractError, as_message, as_schemas
from agentrl.episode import Message
from agentrl.rollout.reply_format import THINK_TAGS
from agentrl.textfiles import valid_unicode

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
_WEIGHTS = ("weight", "loss", "train", "training", "step_loss_mask", "loss_mask", "loss_weight")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MAY_MATTER = re.compile(
    r"loss|train|mask|weight|label|reason|think|thought|cot\b|tool|function|image|audio|video|system"
    r"|prefix|channel|chosen|rejected|template|document|context|history|input"
)
_NEVER_MATTER = ("finish_reason", "stop_reason", "parallel_tool_calls")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """An assistant's holds its reasoning in `<think>`."""
    weights: list[float]
    """Of each message."""
    tools: list[dict[str, Any]]
    task: dict[str, Any]
    """What a prompt sees as `task`."""

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message.tool_calls for message in self.messages)


class _Fields:
    """Remembers which were read, since none may be dropped in silence."""

    def __init__(self, given: Mapping[str, Any], ignored: Collection[str]) -> None:
        plain = {str(name).strip().lower(): value for name, value in given.items()}
        self.left = {k: v for k, v in plain.items() if v is not None and k not in ignored}

    def take(self, *names: str) -> Any:
        """The first that is there. One that says the same again goes with it."""
        value = next((self.left[name] for name in names if name in self.left), None)
        self.left = {k: v for k, v in self.left.items() if not (k in names and v == value)}
        return value

    def weight(self) -> float:
        total = 1.0
        for name in (name for name in _WEIGHTS if name in self.left):
            value = _decoded(self.left.pop(name))
            if not isinstance(value, int | float) or not 0 <= value < float("inf"):
                raise ContractError(f"{name} must be true, false or a number from 0 up", value)
            total *= value
        return total

    def unread(self) -> list[str]:
        return [name for name, value in self.left.items() if value not in ("", [], {})]


def may_change_training(name: str) -> bool:
    return name not in _NEVER_MATTER and bool(_MAY_MATTER.search(name))


def chat_of(row: dict[str, Any], ignored: Collection[str]) -> tuple[Chat, dict[str, Any]]:
    """Also the fields, of the row or of its messages, that it has no use for."""
    fields, unread = _Fields(row, ignored), dict[str, Any]()
    messages, weights = list[Message](), list[float]()
    for given, is_trained in _given_messages(fields):
        if not isinstance(given, Mapping):
            raise ContractError("a message must have a role and a content", given)
        own = _Fields(given, ignored)
        messages.append(_message(own))
        weights.append(own.weight() * is_trained * (messages[-1].role == "assistant"))
        unread |= {name: own.left[name] for name in own.unread()}
    if system := fields.take("system", "system_prompt"):
        head = as_message({"role": "system", "content": system})
        if not messages or messages[0].role != "system":
            messages, weights = [head, *messages], [0, *weights]
        elif head.content != messages[0].content:
            messages[0] = replace(head, content=f"{head.content}\n\n{messages[0].content}")
    roles, scale = [message.role for message in messages], fields.weight()
    if "assistant" not in roles or roles[0] == "assistant":
        raise ContractError("a chat needs a prompt and then an assistant message", roles)
    tools = as_schemas("tools", _decoded(fields.take("tools", "functions") or []))
    tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    task = fields.take("task") if isinstance(row.get("task"), dict) else row
    chat = Chat(messages, [scale * weight for weight in weights], tools, task)
    return chat, unread | {name: fields.left[name] for name in fields.unread()}


def _given_messages(fields: _Fields) -> Iterator[tuple[Any, bool]]:
    """Each with whether it may be trained."""
    if (listed := fields.take("messages", "conversations", "conversation")) is not None:
        if not isinstance(listed := _decoded(listed), list):
            raise ContractError("messages must be a list", listed)
        yield from ((message, True) for message in listed)
        return
    prompt = fields.take("instruction", "prompt", "question", "problem", "input")
    completion = fields.take("output", "completion", "response", "answer")
    if prompt is None or completion is None:
        raise ContractError(
            "a chat needs messages, conversations, instruction and output, or prompt and "
            "completion",
            list(fields.left),
        )
    for pair in _decoded(fields.take("history") or []):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise ContractError("history must be a list of [instruction, output]", pair)
        yield from ((_said(*each), True) for each in zip(("user", "assistant"), pair, strict=True))
    if isinstance(prompt, list):
        yield from ((message, False) for message in prompt)
    else:
        more = fields.take("input", "context")
        yield _said("user", f"{prompt}\n{more}" if more not in (None, "") else prompt), False
    if isinstance(completion, list):
        yield from ((message, True) for message in completion)
    else:
        yield _said("assistant", completion) | {"reasoning": fields.take(*_REASONING)}, True


def _said(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": str(content) if type(content) in (int, float) else content}


def _message(fields: _Fields) -> Message:
    given = str(fields.take("role", "from")).lower()
    role, content = _ROLES.get(given, given), fields.take("content", "value", "refusal")
    calls = _decoded(fields.take("tool_calls", "function_call") or [])
    reasoning = fields.take(*_REASONING) if role == "assistant" else None
    if isinstance(content, list) and all(_is_text(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if given == "function_call":  # ShareGPT's
        written = THINK_TAGS.parse(str(content))
        calls, content, reasoning = _decoded(written.answer), "", THINK_TAGS.reasoning(written)
    if role == "tool":
        fields.take("name", "tool_name")  # its call has that
        content = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
    if not isinstance(reasoning, str | None):
        raise ContractError("a message's reasoning must be text", reasoning)
    message = as_message(
        {
            "role": role,
            "content": "" if content is None and reasoning else _said(role, content)["content"],
            "tool_calls": calls if isinstance(calls, list) else [calls],
            "tool_call_id": fields.take("tool_call_id"),
        }
    )
    return replace(message, content=valid_unicode(THINK_TAGS.render(message.content, reasoning)))


def _is_text(part: Any) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and part.get("type", "text") in ("text", "input_text", "output_text")


def _decoded(value: Any) -> Any:
    """A CSV's cell, and many data sets' column, holds JSON as text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if len(value) < 6 else value)
    return value
