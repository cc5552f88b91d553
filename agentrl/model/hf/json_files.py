"""The JSON files that describe a model."""

import json
from pathlib import Path
from typing import Any

from agentrl.errors import InputError
from agentrl.textfiles import read_text


def read_fields(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}") from error


def write_fields(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")
