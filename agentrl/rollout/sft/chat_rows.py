"""A row of an SFT file as a chat: OpenAI's form, ShareGPT, Alpaca, or prompt and completion."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from agentrl.env.outcomes import ContractError, as_message, as_schemas
from agentrl.episode import Message
from agentrl.rollout.sft.chat_fields import Fields, decoded, may_change_training
from agentrl.rollout.sft.chat_messages import REASONING, in_order_of_calls, messages_of

_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input")
_COMPLETIONS = ("output", "completion", "response", "solution", "answer")
_MORE_TEXT = ("choices", "options", "rationale", "explanation", "passage")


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


def chat_of(row: dict[str, Any], ignored: Collection[str]) -> tuple[Chat, dict[str, bool]]:
    """Also the fields that it has no use for, each with whether that may be a loss."""
    fields, unused = Fields(row, ignored), dict[str, bool]()
    is_listed = not fields.left.keys().isdisjoint(_LISTS)
    tools, given = _tools(fields), list(_given_messages(fields, list(row)))
    if not all(isinstance(message, Mapping) for message, _ in given):
        raise ContractError("a message must have a role and a content", given)
    if given and "<tools>" in str(given[0][0]):  # its system message presents them already
        tools = []
    messages, weights = list[Message](), list[float]()
    for message, usual_weight in given:
        said = list(messages_of(own := Fields(message, ignored), parses_calls=bool(tools)))
        is_reply, weight = said[0].role == "assistant", own.weight()
        messages += said
        weights += [is_reply * (usual_weight if weight is None else weight)] * len(said)
        for name, value in own.unread().items():  # such as `ignore: true`
            unused[name] = may_change_training(name) or (is_reply and isinstance(value, bool))
        if not is_reply and (message.get("train") is True or message.get("loss") is True):
            unused["train, on what is no reply"] = "train" not in ignored
    if isinstance(fields.left.get("system", ""), str) and (
        text := fields.take("system", "system_prompt")
    ):
        head = as_message({"role": "system", "content": text})
        if not messages or messages[0].role != "system":
            messages, weights = [head, *messages], [0, *weights]
        elif head.content != messages[0].content:
            messages[0] = replace(head, content=f"{head.content}\n\n{messages[0].content}")
    roles, scale = [message.role for message in messages], fields.weight()
    if "assistant" not in roles or roles[0] == "assistant":
        raise ContractError("a chat needs a prompt and then an assistant message", roles)
    task = fields.take("task") if isinstance(fields.left.get("task"), dict) else row
    # Beside whole messages, these repeat them. A worked solution has its answer.
    may_lack = (*_PROMPTS, *_COMPLETIONS[:-1], *_MORE_TEXT) * (not is_listed or roles[-1] == "user")
    unused |= {name: may_change_training(name) or name in may_lack for name in fields.unread()}
    weights = weights if scale is None else [scale * weight for weight in weights]
    return Chat(in_order_of_calls(messages), weights, tools, task), unused


def _tools(fields: Fields) -> list[dict[str, Any]]:
    """A field that holds no schemas stays unread."""
    for name in (name for name in ("tools", "functions") if name in fields.left):
        with suppress(ContractError):
            tools = as_schemas(name, decoded(fields.left[name]))
            del fields.left[name]
            return [t if "function" in t else {"type": "function", "function": t} for t in tools]
    return []


def _given_messages(fields: Fields, names: list[str]) -> Iterator[tuple[Any, float]]:
    """Each with its weight, unless it states one."""
    if (listed := fields.take(*_LISTS)) is not None:
        if not isinstance(listed := decoded(listed), list):
            raise ContractError("messages must be a list", listed)
        yield from ((message, 1) for message in listed)
        return
    prompt, completion = fields.take(*_PROMPTS), fields.take(*_COMPLETIONS)
    if prompt is None or completion is None:
        raise ContractError(
            "a chat needs messages, conversations, or a prompt and a completion. Name those among "
            f"{', '.join(names)[:300]} in sft.columns",
            prompt or completion,
        )
    for pair in decoded(fields.take("history") or []):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise ContractError("history must be a list of [instruction, output]", pair)
        yield from ((_said("user", pair[0]), 0), (_said("assistant", pair[1]), 1))
    if isinstance(prompt := _listed(prompt), list):
        yield from ((message, 0) for message in prompt)
    else:
        more = fields.take("input", "context")
        yield _said("user", f"{prompt}\n{more}" if more not in (None, "") else prompt), 0
    if isinstance(completion := _listed(completion), list):
        yield from ((message, 1) for message in completion)
        return
    # A single word is a switch, as in `reasoning: on`.
    thoughts = [name for name in REASONING if not str(fields.left.get(name, "no")).isalpha()]
    yield _said("assistant", completion) | {"reasoning": fields.take(*thoughts)}, 1


def _listed(value: Any) -> Any:
    """Messages, where a cell holds them as text."""
    found = decoded(value) if isinstance(value, str) and value.startswith("[{") else None
    are_messages = isinstance(found, list) and all(
        "role" in each for each in found if isinstance(each, dict)
    )
    return found if are_messages else value


def _said(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}
