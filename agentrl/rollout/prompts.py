"""Prompts as jinja2 templates."""

import re
from collections.abc import Collection
from functools import lru_cache

from jinja2 import StrictUndefined, Template, TemplateError, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from agentrl.errors import InputError, suggest
from agentrl.textfiles import read_text

_FILE_NAME = re.compile(r"[^\s{}]+\.(jinja2|j2|txt|md)")
_SANDBOX = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


class Prompt:
    """A template's text, or the path of a file. Values are inserted, never evaluated."""

    def __init__(self, source: str, variables: Collection[str] | None = None) -> None:
        """Given the `variables` that `render` will get, it refuses any other now."""
        is_file = source.endswith(".jinja") or _FILE_NAME.fullmatch(source)
        self._name = source if is_file else f"The prompt {source[:40]!r}"
        try:
            self._template, used = _compile(read_text(source) if is_file else source)
        except TemplateSyntaxError as error:
            raise InputError(f"{self._name}, line {error.lineno}: {error.message}") from error
        if variables is not None and (unknown := sorted(used.difference(variables))):
            raise InputError(
                f"{self._name}: {unknown[0]} is unknown. {suggest(unknown[0], variables)}"
            )

    def render(self, **variables: object) -> str:
        try:
            return self._template.render(variables)
        except TemplateError as error:
            raise InputError(f"{self._name}: {error}. It has: {', '.join(variables)}.") from error


@lru_cache(maxsize=256)
def _compile(text: str) -> tuple[Template, set[str]]:
    return _SANDBOX.from_string(text), meta.find_undeclared_variables(_SANDBOX.parse(text))
