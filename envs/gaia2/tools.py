"""ARE's tools with valid JSON Schemas: its own have types such as `str | None`."""

import inspect
import re
import tempfile
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator  # comes with ARE
from pydantic import TypeAdapter

_MAX_ERROR_CHARACTERS = 400
_SANDBOX = re.compile(re.escape(tempfile.gettempdir()) + r"/are_simulation_sandbox_\w+/\w+/?")
# Arguments of the Files tools that do nothing, or can only fail.
_IDLE_ARGUMENTS = {
    "open": {"block_size", "cache_options", "compression"},
    "cat": {"recursive", "on_error"},
    "mv": {"recursive", "maxdepth"},
    "rm": {"maxdepth"},
}
# In a mail or chat app with no Files app behind it, these name files of the host.
_ATTACHMENT_ARGUMENTS = {"attachment_path", "attachment_paths"}
DOWNLOADS = {"download_attachment", "download_attachments"}


class MissingDataError(RuntimeError):
    """The scenario's data is not all here, which is no mistake of the model's."""


class Tools:
    def __init__(self, tools: list[Any], max_result_characters: int) -> None:
        tools = [tool for tool in tools if tool.func_name not in DOWNLOADS or _has_files(tool)]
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
            for cause in (error, error.__context__):  # read_document wraps what it catches
                if isinstance(cause, MissingDataError):
                    raise cause from None
            text, limit, fine = _SANDBOX.sub("/", f"Error: {error}"), _MAX_ERROR_CHARACTERS, False
        cut = f"\n[cut: {len(text) - limit} more characters]" if len(text) > limit else ""
        return text[:limit] + cut, fine

    def _checked_call(self, call: Any) -> Any:
        if call.error is not None or call.name not in self._tools:
            raise ValueError(call.error or f"There is no tool '{call.name}'.")
        for problem in Draft202012Validator(self._parameters[call.name]).iter_errors(
            call.arguments
        ):
            raise ValueError(f"Bad arguments for {call.name}. {problem.message}")
        result = self._tools[call.name](**call.arguments)
        if hasattr(result, "close"):  # a file handle, whose text is only a memory address
            result.close()
            return "Opened and closed. To see what a file holds, use cat."
        return result


def _has_files(tool: Any) -> bool:
    return getattr(tool.class_instance, "internal_fs", None) is not None


def _arguments(tool: Any) -> list[Any]:
    """Those that the model can use. ARE lists `**kwargs` too, as a required one."""
    parameters = inspect.signature(tool.function).parameters.values()
    hidden = {p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    hidden |= _IDLE_ARGUMENTS.get(tool.func_name, set())
    if not _has_files(tool):
        hidden |= _ATTACHMENT_ARGUMENTS
    return [argument for argument in tool.args if argument.name not in hidden]


def _parameters(tool: Any) -> dict[str, Any]:
    arguments = _arguments(tool)
    properties = {
        argument.name: _type_schema(argument.type_obj)
        | ({"description": argument.description} if argument.description else {})
        for argument in arguments
    }
    required = [argument.name for argument in arguments if not argument.has_default]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


@cache
def _type_schema(annotation: Any) -> dict[str, Any]:
    return TypeAdapter(Any if annotation is None else annotation).json_schema()
