"""Checking what an environment returns, before anything relies on it."""

import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from agentrl.episode import Action, Message, Observation, ToolCall
from agentrl.redaction import for_the_model
from agentrl.textfiles import plain_number, valid_unicode

_MAX_OBSERVATION, _MAX_MESSAGES = 2**24, 10_000
_HOLD_VALUES = ("default", "const")


class ContractError(ValueError):
    """An environment or a file gave something that the contract does not allow."""

    def __init__(self, rule: str, value: object) -> None:
        super().__init__(f"{rule}, got {reprlib.repr(value)}")


class NumberError(ContractError):
    """A reward or a metric is not a finite number."""


class ImagesError(ContractError):
    """No run can go on past it: the episodes without images would be no fair sample."""


@dataclass(frozen=True)
class Outcome:
    """The checked result of `reset` or `step`."""

    observation: Observation
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    state: str | None
    rewards: dict[str, float]
    metrics: dict[str, float]
    info: Mapping[str, Any]
    role: str | None = None
    """With several roles: whose turn it is, until the game is over."""
    by_role: Mapping[str, "Outcome"] = field(default_factory=dict)
    """With several roles: the same outcome with each role's own reward and success."""


def step_outcome(result: object) -> Outcome:
    if not isinstance(result, tuple | list) or len(result) != 5:
        rule = "it must return (observation, reward, terminated, truncated, info)"
        raise ContractError(rule, result)
    observation, reward, terminated, truncated, info = result
    if not isinstance(info, Mapping):
        raise ContractError("info must be a dict", info)
    success, state = info.get("success", info.get("is_success")), info.get("state")
    return Outcome(
        observation=_observation(observation),
        reward=_number("the reward", reward),
        terminated=_flag("terminated", terminated),
        truncated=_flag("truncated", truncated),
        success=None if success is None else _flag("info['success']", success),
        state=None if state is None else _state_key(state),
        rewards=_named_numbers("rewards", info),
        metrics=_named_numbers("metrics", info),
        info=info,
    )


def reset_outcome(result: object, as_step: Callable[[object], Outcome] = step_outcome) -> Outcome:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ContractError("it must return (observation, info)", result)
    return with_checked_tools(as_step((result[0], 0.0, False, False, result[1])))


def with_checked_tools(outcome: Outcome) -> Outcome:
    if (tools := outcome.info.get("tools")) is None:
        return outcome
    return replace(outcome, info={**outcome.info, "tools": as_schemas("info['tools']", tools)})


def as_schemas(name: str, tools: object) -> list[dict[str, Any]]:
    if isinstance(tools, list | tuple) and all(isinstance(each, Mapping) for each in tools):
        with suppress(TypeError, ValueError, RecursionError):
            return list(json.loads(_shown(_as_json(_no_nulls(tools)))))
    raise ContractError(f"{name} must be a list of JSON Schemas", tools)


def _no_nulls(schema: Any) -> Any:
    """Parquet gives each row's schemas the other rows' fields, as nulls."""
    if isinstance(schema, list | tuple):
        return [_no_nulls(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    may_be_null = "null" in str(schema.get("type") or "null")
    return {
        key: value if key in _HOLD_VALUES else _no_nulls(value)
        for key, value in schema.items()
        if value is not None or (key in _HOLD_VALUES and may_be_null)
    }


def cut_outcome(result: object, as_step: Callable[[object], Outcome]) -> Outcome | None:
    if result is None:
        return None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ContractError("it must return (reward, info), or None", result)
    return as_step(("", result[0], False, True, result[1]))


def finite_rewards(values: Iterable[object]) -> list[float]:
    return [_number("the reward", value) for value in values]


def as_message(value: object) -> Message:
    fields = vars(value) if isinstance(value, Message) else value
    if not isinstance(fields, Mapping):
        raise ContractError("a message must have a role and a content", value)
    role, content = fields.get("role"), fields.get("content")
    if role not in ("system", "user", "assistant", "tool"):
        raise ContractError("a message's role must be system, user, assistant or tool", role)
    calls = fields.get("tool_calls") or ()
    if calls and (role != "assistant" or not isinstance(calls, list | tuple)):
        raise ContractError("tool_calls must be a list, in an assistant's message", calls)
    content = "" if calls and content is None else content
    _refuse_images(fields, *(content if isinstance(content, list) else ()))
    if not isinstance(content, str):
        raise ContractError("a message's content must be text", content)
    call_id = fields.get("tool_call_id")
    call_id = None if call_id is None else str(call_id)
    return Message(role, _shown(content), call_id, tool_calls=tuple(map(_tool_call, calls)))


def _tool_call(value: Any) -> ToolCall:
    """A `ToolCall`, its fields, or OpenAI's form."""
    fields = vars(value) if isinstance(value, ToolCall) else value
    with suppress(AttributeError, KeyError, TypeError, ValueError, RecursionError):
        function = fields.get("function", fields)
        arguments = function.get("arguments") or {}
        text = arguments if isinstance(arguments, str) else _as_json(arguments)
        if isinstance(arguments := json.loads(valid_unicode(text)), dict):
            return ToolCall(str(fields.get("id", "")), valid_unicode(function["name"]), arguments)
    raise ContractError("a tool call needs a name, and arguments that are a JSON object", value)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=plain_number)


def as_action(value: object) -> Action:
    if not isinstance(value, str):
        raise ContractError("an action must be text or an agentrl.Action", value)
    return Action(valid_unicode(value), getattr(value, "tool_calls", ()))


def teachers_action(value: object) -> Action:
    action = as_action(value)
    return Action(action, (call if call.error else _tool_call(call) for call in action.tool_calls))


def _shown(text: str) -> str:
    return for_the_model(valid_unicode(text))


def _refuse_images(*holders: object) -> None:
    for holder in (each for each in holders if isinstance(each, Mapping)):
        for value in map(holder.get, ("images", "image", "image_url")):
            if value is not None and not (isinstance(value, list | str) and not value):
                raise ImagesError("images are not supported", value)


def _observation(value: object) -> Observation:
    _refuse_images(value)
    if not isinstance(value, str | list | tuple):
        raise ContractError("an observation must be text or a list of messages", value)
    if not isinstance(value, str) and len(value) > _MAX_MESSAGES:
        raise ContractError(f"an observation has at most {_MAX_MESSAGES:,} messages", len(value))
    said = _shown(value) if isinstance(value, str) else [as_message(each) for each in value]
    size = len(said) if isinstance(said, str) else sum(len(each.content) for each in said)
    if size > _MAX_OBSERVATION:
        raise ContractError(f"an observation has at most {_MAX_OBSERVATION:,} characters", size)
    return said


def _number(name: str, value: object) -> float:
    if (number := _as_float(value)) is None or not math.isfinite(number):
        by_role = " (or a dict, if it sets turn_roles)" * (
            name == "the reward" and isinstance(value, Mapping)
        )
        raise NumberError(f"{name} must be a finite number{by_role}", value)
    return number


def _flag(name: str, value: object) -> bool:
    if (number := _as_float(value)) not in (0, 1):
        raise ContractError(f"{name} must be true or false", value)
    return bool(number)


def _as_float(value: Any) -> float | None:
    """Gymnasium's rewards are `SupportsFloat`, as an array or a tensor of one number is."""
    if hasattr(value, "__float__") and not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    return None


def _named_numbers(key: str, info: Mapping[str, Any]) -> dict[str, float]:
    values = info.get(key, {})
    if not isinstance(values, Mapping):
        raise ContractError(f"info['{key}'] must be a dict of numbers", values)
    return {_shown(str(n)): _number(f"info['{key}'][{n!r}]", of) for n, of in values.items()}


def _state_key(state: object) -> str:
    if isinstance(state, str):
        return _shown(state)
    try:
        return _shown(json.dumps(state, sort_keys=True, default=plain_number))
    except (TypeError, AttributeError, ValueError, RecursionError):
        raise ContractError("info['state'] must be text or other JSON data", state) from None
