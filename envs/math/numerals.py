"""The ways in which people and models write a number."""

import re
from decimal import Decimal

_DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)"
_POWER_OF_TEN = r"10\s*\^\s*(?:\{\s*([-+]?\d{1,3})\s*\}|([-+]?\d{1,3})(?!\d))"
_SCIENTIFIC = re.compile(
    rf"(?<![\w.^/])(?<!/ )(?<!div )({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})(?![\w.^])"
    rf"|\s*(?:\\times|\\cdot|[*x\u00d7])\s*{_POWER_OF_TEN})"
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(
    rf"(?<![\w.])({_DECIMAL})(?:\s|\\[ ,;])*(\\text\w*\{{\s*)?({'|'.join(_SCALES)})s?\b", re.I
)
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:(?:\\[,; ]|\{,\}|,\\!|[\u2009\u202f])\d{3})+(?!\d)")
_ROOT = re.compile(r"\u221a\s*(?:(\d+(?:\.\d+)?|[a-z])|\(([^()]*)\))")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}

_UNIT = re.compile(
    r"(?:\\(?:text|mathrm)\w*\{[^{}\d]*\}|(?<![\\a-z])[a-z]+)\s*\^\s*\{?-?\d\}?", re.I
)
_FRACTION = re.compile(
    r"(?:\d+\s*)?\\[dt]?frac\s*(?:\{\s*-?\d+\s*\}|\d)\s*(?:\{\s*\d+\s*\}|\d)|(?:\d+ )?\d+\s*/\s*\d+"
)
_NUMERAL = re.compile(rf"(?:\d{{1,3}}(?:,\d{{3}})+(?:\.\d*)?|{_DECIMAL})")
_OPERATION = re.compile(
    r"[\d)}](?:\s|\\[,; ]|\\right\W)*(?:[-+*/^(\u00d7\u00f7\u00b7]|\\(?:times|cdot|div|left))"
    r"(?:[\s({-]|\\left|\\[,; ])*[\d.]"
    r"|\\(?:[dt]?frac|d?binom|sqrt|log|ln|exp|sin|cos|tan|[lr]floor|[lr]ceil)|\bsqrt|[\d)]!"
)
_LONGEST_RESULT = 2000


def plainly(text: str) -> str:
    """With each number in exact decimal digits, which math-verify does not misread."""
    text = _THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text.translate(_FULL_WIDTH))
    text = _ROOT.sub(lambda found: f"\\sqrt{{{found[1] or found[2]}}}", text)
    text = _SCIENTIFIC.sub(lambda f: _shifted(f[1], int(f[2] or f[3] or f[4])), text)
    return _SCALED.sub(lambda f: _shifted(f[1], _SCALES[f[3].lower()]) + (f[2] or ""), text)


def is_plain_number(gold: str) -> bool:
    return bool(_NUMERAL.fullmatch(plainly(gold).strip("$ \n").lstrip("+-")))


def is_worked_out(answer: str, allow_fraction: bool) -> bool:
    """Whether it ends in one number, with nothing left to compute."""
    if len(result := answer.rpartition("=")[2]) > _LONGEST_RESULT:
        return False
    result = _UNIT.sub("", re.sub(_POWER_OF_TEN, "1", plainly(result)))
    return not _OPERATION.search(_FRACTION.sub("1", result) if allow_fraction else result)


def _shifted(digits: str, places: int) -> str:
    return format(Decimal(f"{digits}e{places}"), "f")
