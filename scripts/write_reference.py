"""Write docs/reference.md from the commands and the recipe's schema."""

import inspect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from agentrl.cli import app
from agentrl.config.problems import holds_several, section_in
from agentrl.config.schema import Recipe
from agentrl.config.section import Section

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_OPENING = """\
# Reference

Every command and recipe key. `python scripts/write_reference.py` writes this page from the code.

## Commands

The exit status is 0 when done, 2 for bad input and 1 for anything else.
"""
_BEFORE_KEYS = """\
## Recipe keys

[Recipes](recipes.md) has the syntax. An empty default is `null`, and a required key is required
only where its section is set.
"""


def reference() -> str:
    commands = typer.main.get_group(app).commands
    parts = [_OPENING, *(_command(name, command) for name, command in commands.items())]
    parts.append(_BEFORE_KEYS)
    for name, field in Recipe.model_fields.items():
        if rows := list(_key_rows(name, field)):
            about = f"{_one_line(field.description)}\n\n" if field.description else ""
            parts.append(f"### {name}\n\n{about}{_table(('Key', 'Default', ''), rows)}")
    return "\n".join(parts)


def _command(name: str, command: Any) -> str:
    usage, rows = [f"agentrl {name}"], []
    for parameter in command.params:
        spelled = str(parameter.metavar or parameter.name.upper())
        if parameter.param_type_name == "option":
            spelled = parameter.opts[0] + ("" if parameter.is_flag else f" {spelled}")
        spelled += "..." if parameter.nargs == -1 or parameter.multiple else ""
        usage.append(spelled if parameter.required else f"[{spelled}]")
        unset = parameter.default is None or parameter.default is False
        default = "" if unset else _value(parameter.default)
        rows.append((f"`{spelled}`", default, _one_line(parameter.help)))
    text = f"### {name}\n\n`{' '.join(usage)}`\n\n{inspect.cleandoc(command.help or '')}\n"
    return f"{text}\n{_table(('', 'Default', ''), rows)}" if rows else text


def _key_rows(key: str, field: FieldInfo) -> Iterator[tuple[str, ...]]:
    section: type[Section] | None = section_in(field)
    if holds_several(field) and "." in key:
        yield f"`{key}`", "", _one_line(field.description)
    key = f"{key}.NAME" if holds_several(field) else key
    # A member's `env` and the like have the keys of the recipe's own section.
    listed_elsewhere = "." in key and section in map(section_in, Recipe.model_fields.values())
    if section is None or (listed_elsewhere and key != "mix.NAME"):
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else "" if default is None else _value(default)
        yield f"`{key}`", shown, _one_line(field.description)
        return
    for name, inner in section.model_fields.items():
        yield from _key_rows(f"{key}.{name}", inner)


def _value(value: object) -> str:
    plain = to_jsonable_python(value)
    return f"`{plain if isinstance(plain, str) else json.dumps(plain)}`"


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", r"\|")


def _table(heading: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    lines = [heading, ("---",) * len(heading), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
