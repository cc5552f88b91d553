"""Numbers as the stylesheet's colours."""

import math
from collections.abc import Iterable

import numpy as np

from agentrl.advantages.trajectory import Floats

_SHADES = 5
_STRIP_PIECES = 24


def shade(value: float, largest: float) -> int:
    """From 0, for no more than a rounding error, to `_SHADES`."""
    if largest <= 1e-9 or not math.isfinite(value):
        return 0
    return math.ceil(_SHADES * min(1, abs(value) / largest) - 1e-6)


def tone(value: float, largest: float) -> str:
    return f"{'up' if value > 0 else 'down'}{shade(value, largest)}"


def largest_of(values: Iterable[float]) -> float:
    return max(filter(math.isfinite, map(abs, values)), default=0.0)


def strip(tokens: Floats, largest: float) -> list[str]:
    """A reply in a few pieces, each as its strongest token: a mean would hide that one."""
    pieces = np.array_split(tokens, min(len(tokens), _STRIP_PIECES))
    return [tone(float(piece[np.abs(piece).argmax()]), largest) for piece in pieces]


def figure(value: float | None, form: str = "%.3g") -> str:
    """Without rounding errors, or a sign on 0."""
    return "" if value is None else form % (round(value, 9) + 0)
