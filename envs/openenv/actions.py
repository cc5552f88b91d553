"""From a model's reply to the typed action that a server takes."""

import json
from typing import Any

from agentrl import parse_json


class ActionType:
    def __init__(self, schema: dict[str, Any]) -> None:
        fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        self.fields = set(fields)
        self.is_tool_call = {"tool_name", "arguments"} <= self.fields
        only = next(iter(fields.values())) if len(fields) == 1 else {}
        self.is_text = only.get("type") == "string" and "enum" not in only
        self._schema = schema | {"properties": fields}

    @property
    def instruction(self) -> str:
        if self.is_text or self.is_tool_call:
            return ""
        schema = json.dumps(self._schema, ensure_ascii=False)
        return f"Each turn, reply with one JSON object that fits this schema: {schema}"

    def read(self, reply: str) -> dict[str, Any]:
        """Raises ValueError, with words for the model."""
        if self.is_text:
            return dict.fromkeys(self.fields, reply)
        start, end = reply.find("{"), reply.rfind("}")
        if not 0 <= start < end:
            raise ValueError("The reply holds no JSON object.")
        value, error = parse_json(reply[start : end + 1])
        if error is not None:
            raise ValueError(error)
        return dict(value)

    def complaint(self, sent: dict[str, Any], details: dict[str, Any]) -> str | None:
        """None if the action is not to blame: a server's own bad observation has the same code."""
        errors = details["errors"] if details.get("code") == "VALIDATION_ERROR" else []
        places = {error["loc"][0] for error in errors if error["loc"]}
        if not errors or not places <= self.fields | sent.keys():
            return None
        return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in errors)
