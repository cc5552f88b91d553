"""An environment's `info` as an episode keeps it: a copy in JSON data, without known secrets."""

import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from agentrl.redaction import for_the_model
from agentrl.textfiles import valid_unicode

_MAX_CHARACTERS = 2**16


def kept_info(info: Mapping[str, Any]) -> dict[str, Any]:
    """What cannot be kept leaves a note of what it was. The episode has `tools` already."""
    return _blanked({str(name): _copy(value) for name, value in info.items() if name != "tools"})


def _copy(value: Any) -> Any:
    if value is None or type(value) in (bool, float):
        return value
    try:
        text = _ENCODER.encode(value)
    except (TypeError, ValueError, RecursionError):
        return _note(value)
    if len(text) > _MAX_CHARACTERS:
        return f"<{len(text):,} characters, of which info keeps {_MAX_CHARACTERS:,} at most>"
    return _DECODER.decode(text)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist") and getattr(value, "nbytes", 0) <= _MAX_CHARACTERS:
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return vars(value) if is_dataclass(value) else _note(value)


def _note(value: object) -> str:
    return f"<{type(value).__name__}>"


def _blanked(fields: dict[str, Any]) -> dict[str, Any]:
    def safe(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(safe, value))
        return for_the_model(valid_unicode(value)) if isinstance(value, str) else value

    return {name: safe(value) for name, value in fields.items()}


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_plain)
_DECODER = json.JSONDecoder(object_hook=_blanked)
