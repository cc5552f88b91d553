"""Prompts as jinja2 templates."""

from functools import lru_cache

from jinja2 import StrictUndefined, Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from agentrl.errors import InputError
from agentrl.textfiles import read_text

_SANDBOX = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


class Prompt:
    """A template's text, or the path of a `.jinja` file. Values are inserted, never evaluated."""

    def __init__(self, source: str) -> None:
        is_file = source.endswith(".jinja")
        self._name = source if is_file else f"The prompt {source[:40]!r}"
        try:
            self._template = _compile(read_text(source) if is_file else source)
        except TemplateSyntaxError as error:
            raise InputError(f"{self._name}, line {error.lineno}: {error.message}") from error

    def render(self, **variables: object) -> str:
        try:
            return self._template.render(variables)
        except TemplateError as error:
            raise InputError(f"{self._name}: {error}. It has: {', '.join(variables)}.") from error


@lru_cache(maxsize=256)
def _compile(text: str) -> Template:
    return _SANDBOX.from_string(text)
