"""The ways in which people and models write a number."""

import re
import unicodedata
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
_THOUSANDS = re.compile(
    r"(?<![\d.,^_])(?<!\d )\d{1,3}"
    r"(?:(?:\\[,; ]|\{,\}|,\\!|[ \u00a0\u2009\u202f])\d{3}){1,20}(?![\d/]| \d)"
)
_SUPERSCRIPT = re.compile(r"[\u207a\u207b]?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_STARRED_POWER = re.compile(r"(?<=[\d)])\*\*(-?\d+)(?![\d.]|\*\*)")
_VULGAR_FRACTION = re.compile(r"[\u00bc-\u00be\u2150-\u215e]")
_ROOT = re.compile(r"\u221a\s*(?:(\d+(?:\.\d+)?|[a-z])|\(([^()]*)\))")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}

_UNIT = re.compile(
    r"(?:\\(?:text|mathrm)\w*\{[^{}\d]*\}|(?<![\\a-z])[a-z]+)\s*\^\s*\{?-?[1-9]\}?", re.I
)
_FRACTION = re.compile(
    r"(?:\d+\s*)?\\[dt]?frac\s*(?:\{\s*-?\d+\s*\}|\d)\s*(?:\{\s*\d+\s*\}|\d)|(?:\d+ )?\d+\s*/\s*\d+"
)
_NUMERAL = re.compile(rf"(?:\d{{1,3}}(?:,\d{{3}})+(?:\.\d*)?|{_DECIMAL})")
_FUNCTION = re.compile(
    r"\\(?:[dt]?frac|d?binom|sqrt|log|ln|exp|sin|cos|tan|[lr]floor|[lr]ceil)|\bsqrt|[\d)]!"
)
_SUBSCRIPT = re.compile(r"_\{?\d+")
_ORNAMENT = re.compile(
    r"\\(?:text[a-z]{0,6}|mathrm|mbox)\s*\{[^{}\d]*\}|\^\{?\\circ\}?|\\?[$%]|\\[ ,;!]"
    r"|[\u00b0\u00a3\u00a5\u20ac]|(?<![^ /])[A-Za-z]+/?"
)
# As in "18 (in 2 days)", whose second number is no second answer.
_ASIDE = re.compile(r"(?<=[ {])\((?:in|after|for|per|on|by|with|from|out of) [\w .,]{1,40}\)")
_LONGEST_RESULT = 2000


def plainly(text: str) -> str:
    """With each number in exact decimal digits, which math-verify does not misread."""
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{_decomposed(found)}}}", _ASIDE.sub("", text))
    text = _VULGAR_FRACTION.sub(lambda f: _as_fraction(*_decomposed(f).split("\u2044")), text)
    text = _STARRED_POWER.sub(r"^{\1}", text.translate(_FULL_WIDTH))
    text = _THOUSANDS.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    text = _ROOT.sub(lambda found: f"\\sqrt{{{found[1] or found[2]}}}", text)
    text = _SCIENTIFIC.sub(lambda f: _shifted(f[1], int(f[2] or f[3] or f[4])), text)
    return _SCALED.sub(lambda f: _shifted(f[1], _SCALES[f[3].lower()]) + (f[2] or ""), text)


def bare(text: str) -> str:
    """Without currency, units and words."""
    return _ORNAMENT.sub("", _UNIT.sub("", text)).strip()


def count_numbers(text: str) -> int:
    return len(_NUMERAL.findall(_SUBSCRIPT.sub("", _UNIT.sub("", text))))


def plain_number(gold: str) -> Decimal | None:
    """42 from `42`, `x = 42`, `\\$42` or `42 apples`."""
    number = bare(re.sub(r"\A\$?[a-z] ?=", "", plainly(gold)))
    is_plain = _NUMERAL.fullmatch(number[1:] if number.startswith(("+", "-")) else number)
    return Decimal(number.replace(",", "")) if is_plain else None


def is_worked_out(answer: str, allow_fraction: bool) -> bool:
    """Whether it ends in one number, with nothing left to compute."""
    if len(result := answer.rpartition("=")[2]) > _LONGEST_RESULT:
        return False
    result = re.sub(_POWER_OF_TEN, "1", plainly(result))
    result = _FRACTION.sub("1", result) if allow_fraction else result
    return count_numbers(result) <= 1 and not _FUNCTION.search(result)


def _decomposed(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0])


def _as_fraction(above: str, below: str) -> str:
    return f"\\frac{{{above}}}{{{below}}}"


def _shifted(digits: str, places: int) -> str:
    return format(Decimal(f"{digits}e{places}"), "f")
