"""The messages of an SFT row, however its data set spells them."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from agentrl.env.outcomes import ContractError, as_message
from agentrl.episode import Message
from agentrl.rollout.formats.reply_format import THINK_TAGS
from agentrl.rollout.sft.chat_fields import Fields, decoded
from agentrl.textfiles import valid_unicode

REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}


def messages_of(fields: Fields, parses_calls: bool) -> Iterator[Message]:
    """One, or one for each result that it holds. `parses_calls` reads `<tool_call>` in text."""
    given = str(fields.take("role", "from")).lower()
    role, content = _ROLES.get(given, given), _text(fields.take("content", "value", "refusal"))
    calls = decoded(fields.take("tool_calls", "function_call") or [])
    reasoning = fields.take(*REASONING) if role == "assistant" else None
    if not isinstance(reasoning, str | None):
        raise ContractError("a message's reasoning must be text", reasoning)
    if role == "assistant" and isinstance(content, str):
        written = THINK_TAGS.parse(content)
        thought = THINK_TAGS.reasoning(written)
        if reasoning and thought and thought != reasoning.strip():
            raise ContractError(
                "a reply has reasoning in its text, and other in a field", reasoning
            )
        rest, tagged = _tagged(written.answer, "tool_call")
        if given == "function_call":  # ShareGPT's
            calls, content, reasoning = decoded(written.answer), "", reasoning or thought
        elif parses_calls and tagged and all(isinstance(decoded(each), dict) for each in tagged):
            calls, content, reasoning = list(map(decoded, tagged)), rest, reasoning or thought
        elif reasoning:
            content = written.answer
    contents = ["" if content is None and reasoning else content]
    if role == "tool":
        fields.take("name", "tool_name")  # its call has that
        is_data = isinstance(content, dict | list) and "'type': 'image" not in str(content)
        text = json.dumps(content, ensure_ascii=False) if is_data else content
        rest, tagged = _tagged(text, "tool_response") if isinstance(text, str) else ("", [])
        contents = tagged if tagged and not rest else [text]  # the template adds those tags
    own = {"role": role, "tool_call_id": fields.take("tool_call_id")}
    own["tool_calls"] = calls if isinstance(calls, list) else [calls]
    for each in contents:
        message = as_message(own | {"content": each})
        yield replace(message, content=valid_unicode(THINK_TAGS.render(message.content, reasoning)))


def in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Templates drop the ids, and so pair results with calls by their places."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        own, ids = list(run), [call.id for before in ordered[-1:] for call in before.tool_calls]
        if is_result and all(each.tool_call_id in ids for each in own):
            own.sort(key=lambda each: ids.index(each.tool_call_id or ""))
        ordered += own
    return ordered


def _text(content: Any) -> Any:
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    return str(content) if type(content) in (int, float) else content


def _is_text_part(part: Any) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and part.get("type") in ("text", "input_text", "output_text")


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """What is outside these tags, and what is in each pair."""
    parts = re.split(f"</?{tag}>", text)
    if len(parts) % 2 == 0:
        return text, []
    return "".join(parts[::2]).strip(), [part.strip() for part in parts[1::2]]
