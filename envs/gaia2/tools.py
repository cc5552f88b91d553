"""ARE's tools with valid JSON Schemas: its own have types such as `str | None`."""

from functools import cache
from typing import Any

from jsonschema import Draft202012Validator  # comes with ARE
from pydantic import TypeAdapter

_MAX_ERROR_CHARACTERS = 400


class Tools:
    def __init__(self, tools: list[Any], max_result_characters: int) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._parameters = {tool.name: _parameters(tool) for tool in tools}
        self._max_characters = max_result_characters

    def schemas(self) -> list[dict[str, Any]]:
        functions = (
            {"name": name, "description": tool.function_description or ""}
            | {"parameters": self._parameters[name]}
            for name, tool in self._tools.items()
        )
        return [{"type": "function", "function": function} for function in functions]

    def run(self, call: Any) -> tuple[str, bool]:
        """The result, and whether the call went through."""
        try:
            text, limit, fine = str(self._checked_call(call)), self._max_characters, True
        except Exception as error:  # how ARE's apps answer a wrong id or date
            text, limit, fine = f"Error: {error}", _MAX_ERROR_CHARACTERS, False
        cut = f"\n[cut: {len(text) - limit} more characters]" if len(text) > limit else ""
        return text[:limit] + cut, fine

    def _checked_call(self, call: Any) -> Any:
        if call.error is not None or call.name not in self._tools:
            raise ValueError(call.error or f"There is no tool '{call.name}'.")
        for problem in Draft202012Validator(self._parameters[call.name]).iter_errors(
            call.arguments
        ):
            raise ValueError(f"Bad arguments for {call.name}. {problem.message}")
        return self._tools[call.name](**call.arguments)


def _parameters(tool: Any) -> dict[str, Any]:
    properties = {
        argument.name: _type_schema(argument.type_obj)
        | ({"description": argument.description} if argument.description else {})
        for argument in tool.args
    }
    required = [argument.name for argument in tool.args if not argument.has_default]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


@cache
def _type_schema(annotation: Any) -> dict[str, Any]:
    return TypeAdapter(Any if annotation is None else annotation).json_schema()
