"""Terminal colours as words. A rendering often shows the state in nothing but its colours."""

from rich.style import Style
from rich.text import Text

_NAMES = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")


def spell_colours(rendering: str) -> str:
    """A red S becomes `[S red]`."""
    text = Text.from_ansi(rendering)
    pieces, done = [], 0
    for start, end, style in text.spans:
        if isinstance(style, Style) and (names := _colour_names(style)):
            pieces += [text.plain[done:start], f"[{text.plain[start:end]} {' '.join(names)}]"]
            done = end
    return "".join([*pieces, text.plain[done:]]).strip("\n")


def _colour_names(style: Style) -> list[str]:
    return [
        _NAMES[colour.number % 8]
        if colour.number is not None and colour.number < 16
        else colour.name
        for colour in (style.color, style.bgcolor)
        if colour is not None and not colour.is_default
    ]
