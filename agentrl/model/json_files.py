"""The JSON files that describe a model."""

import json
from pathlib import Path
from typing import Any

from agentrl.textfiles import read_text


def read_fields(path: Path) -> dict[str, Any]:
    return dict(json.loads(read_text(path)))


def write_fields(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")
