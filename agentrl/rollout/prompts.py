"""Prompts as jinja2 templates."""

import re
from collections.abc import Collection
from functools import lru_cache

from jinja2 import StrictUndefined, Template, TemplateError, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from agentrl.errors import InputError, suggest
from agentrl.textfiles import plain_number, read_text
from agentrl.watchdog.alarm import Overdue

_FILE_NAME = re.compile(r"[^\s{}]+\.(jinja2|j2|txt|md)")
_SANDBOX = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_SANDBOX.policies["json.dumps_kwargs"] = {"sort_keys": True, "default": plain_number}
_MAX_CHARACTERS = 2**27
PROMPT_FILES: dict[str, str] = {}


class Prompt:
    """A jinja2 template, as text or as a file's path. Values are inserted, never evaluated."""

    def __init__(self, source: str, variables: Collection[str] | None = None) -> None:
        """If you list the allowed `variables`, a template that uses another is refused now."""
        is_file = source.endswith(".jinja") or _FILE_NAME.fullmatch(source)
        self._name = source if is_file else f"The prompt {source[:40]!r}"
        try:
            self._template, self.used = _compile(prompt_file(source) if is_file else source)
        except TemplateSyntaxError as error:
            raise InputError(f"{self._name}, line {error.lineno}: {error.message}") from error
        if variables is not None and (unknown := sorted(self.used.difference(variables))):
            raise InputError(
                f"{self._name}: {unknown[0]} is unknown. {suggest(unknown[0], variables)}"
            )

    def render(self, **variables: object) -> str:
        """Return the template's text. A missing variable raises InputError."""
        pieces, size = [], 0
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                if (size := size + len(piece)) > _MAX_CHARACTERS:
                    raise InputError(f"{self._name} gives over {_MAX_CHARACTERS:,} characters.")
        except TemplateError as error:
            raise InputError(f"{self._name}: {error}. It has: {', '.join(variables)}.") from error
        except Overdue as overdue:
            overdue.add_note(f" ({self._name})")
            raise
        return "".join(pieces)


def prompt_file(name: str) -> str:
    """Read once for a run: each episode builds its prompts, and an edit must not reach it."""
    if name not in PROMPT_FILES:
        PROMPT_FILES[name] = read_text(name)
    return PROMPT_FILES[name]


@lru_cache(maxsize=256)
def _compile(text: str) -> tuple[Template, set[str]]:
    return _SANDBOX.from_string(text), meta.find_undeclared_variables(_SANDBOX.parse(text))
