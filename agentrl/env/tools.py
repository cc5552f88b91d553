"""Typed Python functions as tools that a model can call."""

import copy
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Self, get_type_hints

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from agentrl.episode import Message, ToolCall
from agentrl.errors import InputError, suggest
from agentrl.redaction import for_the_model, redacted
from agentrl.watchdog.calls import DeadlineError, run_within
from agentrl.watchdog.clocks import seconds_left

_MAX_ERROR_CHARACTERS = 400


class ToolError(Exception):
    """Raise it in a tool when the model made a mistake. The model sees the message, and plays on.

    Any other exception ends the episode as failed.
    """


@dataclass(frozen=True)
class ToolResult(Message):
    """The `tool` message that `Toolbox.run` returns for a call."""

    failed: bool = False
    """Whether `content` is an error message."""


class _WithoutTitles(GenerateJsonSchema):
    """Titles only repeat the names, and every token of a schema is in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool(ABC):
    def __init__(self, name: str, description: str, parameters: dict[str, Any]) -> None:
        self.name = name
        about = {"name": name, "description": description.strip(), "parameters": parameters}
        self.schema = {"type": "function", "function": about}

    @abstractmethod
    async def run(self, arguments: dict[str, Any]) -> str:
        """Raises ToolError for the model's mistake."""


class FunctionTool(Tool):
    """What `tool` makes of a function. It can still be called as the function was."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self._function = function
        docs = docstring_parser.parse(inspect.getdoc(function) or "")
        if not docs.description:
            raise InputError(f"The tool {self.name} needs a docstring: the model reads it.")
        described = {parameter.arg_name: parameter.description for parameter in docs.params}
        types = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name == "self":
                continue
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if name not in types or not by_name:
                raise InputError(f"The tool {self.name} needs a named, typed parameter for {name}.")
            # Aliased, so that a parameter may be called `json` or `schema` as pydantic's own are.
            about = Field(alias=name)
            if described.get(name):
                about = Field(alias=name, description=described[name])
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"argument_{name}"] = (Annotated[types[name], about], default)
        strict = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
        self._arguments = create_model(self.name, __config__=strict, **fields)
        parameters = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        del parameters["title"]
        super().__init__(self.name, docs.description, parameters)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        bound = copy.copy(self)
        bound._function = self._function.__get__(instance, owner)
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    async def run(self, arguments: dict[str, Any]) -> str:
        result = self(**self._checked(arguments))
        if inspect.isawaitable(result):
            result = await result
        return result if isinstance(result, str) else to_json(result, fallback=_plain).decode()

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # As JSON, in which strict types still take a date as text and a tuple as a list.
            checked = self._arguments.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError(f"Bad arguments for {self.name}. {'; '.join(problems)}") from None
        return {name.removeprefix("argument_"): value for name, value in checked}


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def tool(function: Callable[..., Any]) -> FunctionTool:
    """Decorate a function or method, sync or async, to make it a tool for a `Toolbox`.

    The tool's schema comes from the type hints and the docstring, including any `Args` section. You
    can still call the function as before.
    """
    return FunctionTool(function)


class Toolbox:
    """A set of tools, each made by `@agentrl.tool` or `McpServer.tools`."""

    def __init__(self, tools: Iterable[Tool], max_result_characters: int = 8000) -> None:
        self._tools: dict[str, Tool] = {}
        self._max_characters = max_result_characters
        for each in tools:
            if not isinstance(each, Tool):
                raise InputError(f"{each!r} is not a tool. Decorate it with @agentrl.tool.")
            if self._tools.setdefault(each.name, each) is not each:
                raise InputError(f"Two tools are called {each.name}.")

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools' JSON Schemas in OpenAI's form. Return them from `reset` as `info["tools"]`."""
        return [each.schema for each in self._tools.values()]

    async def run(self, calls: Iterable[ToolCall]) -> list[ToolResult]:
        """Run the calls in order, and return a message for each. Use these as the observation."""
        results, has_timed_out = [], False
        for call in calls:
            try:
                if has_timed_out:
                    raise ToolError("Not run, since the call before it timed out.")
                text = await run_within(_seconds_for_a_tool(), partial(self._run_one, call))
                text, failed = _cut(for_the_model(text), self._max_characters), False
            except ToolError as error:
                text, failed = _cut(redacted(f"Error: {error}"), _MAX_ERROR_CHARACTERS), True
            except DeadlineError:
                text, failed, has_timed_out = f"Error: {call.name} timed out.", True, True
            results.append(ToolResult("tool", text, call.id, failed))
        return results

    async def _run_one(self, call: ToolCall) -> str:
        if call.error is not None:
            raise ToolError(call.error)
        if call.name not in self._tools:
            name = re.sub(r"\s+", " ", call.name[:64])
            raise ToolError(f"There is no tool '{name}'. {suggest(name, self._tools)}")
        return await self._tools[call.name].run(call.arguments)


def _seconds_for_a_tool() -> float:
    """What is left of `env.timeout`, less some for the rest of the step."""
    return (left := seconds_left()) - min(0.3 * left, 2)


def _cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[:limit]}\n[cut: {len(text) - limit} more characters]"
