"""The arguments of a call, from JSON or from text that a tool's schema gives a type."""

import ast
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

Tools = Sequence[Mapping[str, Any]]

MAX_CHARACTERS, _MAX_NESTING = 2**20, 64
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def parse_json(text: str) -> tuple[Any, str | None]:
    """Parse a model's JSON. Return `(value, None)`, or `(None, error)` to show the model."""
    if len(text) > MAX_CHARACTERS:
        return None, f"That JSON has more than {MAX_CHARACTERS:,} characters."
    try:
        value = json.loads(text, parse_constant=_refuse, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        return None, f"That is not valid JSON: {error}"
    level = [value]
    for _ in range(_MAX_NESTING):
        lists = (
            item.values() if isinstance(item, dict) else item for item in level if _nests(item)
        )
        if not (level := [child for children in lists for child in children]):
            return value, None
    return None, f"That JSON is nested more than {_MAX_NESTING} deep."


def typed(texts: Mapping[str, str], name: str, tools: Tools) -> dict[str, Any]:
    """A value that does not fit its type stays text, for the tool to refuse."""
    functions = (_part(tool, "function") or tool for tool in tools)
    schema = next((_part(f, "parameters") for f in functions if f.get("name") == name), {})
    properties = _part(schema, "properties")
    others = _part(schema, "additionalProperties")
    return {
        key: _value(text, _types(properties.get(key, others), schema, set()))
        for key, text in texts.items()
    }


def _value(text: str, types: set[str]) -> Any:
    if types == {"string"}:
        return text
    value, error = parse_json(text)
    if error and text.strip().startswith(("True", "False", "None", "[", "{")):
        # Qwen's templates write some values as Python does, and so do its models.
        problems = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
        with suppress(*problems), warnings.catch_warnings(action="ignore"):
            value, error = parse_json(json.dumps(ast.literal_eval(text.strip())))
    if error or isinstance(value, str) or ("string" in types and _TYPES[type(value)] not in types):
        return text
    return value


def _types(schema: Any, root: Mapping[str, Any], followed: set[str]) -> set[str]:
    """Those that the schema names. Integers count as numbers."""
    if not isinstance(schema, Mapping):
        return set()
    if named := schema.get("type"):
        names = map(str, named if isinstance(named, list) else [named])
        found = {"number" if each == "integer" else each for each in names}
        return found | {"null"} if schema.get("nullable") else found
    if isinstance(pointer := schema.get("$ref"), str) and pointer not in followed:
        followed.add(pointer)
        target = root
        for key in pointer.split("/")[1:]:
            target = _part(target, key)
        return _types(target, root, followed)
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    choices = (each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema, key))
    return {_TYPES.get(type(value), "string") for value in values}.union(
        *(_types(each, root, followed) for each in choices)
    )


def _part(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return part if isinstance(part := holder.get(key), Mapping) else {}


def _listed(holder: Mapping[str, Any], key: str) -> list[Any]:
    return part if isinstance(part := holder.get(key), list) else []


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse(text[:20])


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a finite number")
