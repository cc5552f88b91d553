"""What an answer says beside its value. math-verify drops words, and computes with dates."""

import re

from .numerals import bare, count_numbers, plainly

_MARKUP = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|mathrm|mbox)\b|[{}$]")
_SPACE = re.compile(r"(?:\s|~|\\[ ,;]|\\q?quad)+")
_IN_TEXT = re.compile(r"\\(?:text[a-z]{0,6}|mathrm|mbox)\s*\{([^{}]*)\}")
# Only next to the value, since "the least is 5", "5 more eggs" and "5 units squared" are 5.
_QUALIFIER = re.compile(
    r"(?i:(n't|(?<![\w\\])(?:not|never|but|except|than|at least|at most|(?<!left )over|under"
    r"|above|below|up to|minus|negative|half|twice))(?: (?:be|of|equal|to|exactly)){0,3})"
    r" ?(?=[-\d\\(]|\b[A-Z]\b)"
    r"|(?i:\d ?(dozen|squared|cubed|factorial|halves|thirds|or [a-z]{2}"
    r"|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand|[mb]illion)th(?:s|(?! ?[a-z])))"
    r"|\b(or (?:more|less|fewer)|and a (?:half|third|quarter))\b)"
)
_DIGIT_GROUPS = re.compile(r"\d+([-/.])\d+\1\d+|\d+(?: \d+)+")
_TIME = re.compile(r"0?(\d{1,2}:\d\d)(?![\d:]) ?(?:([ap])\.? ?m\b)?")
_BASE = re.compile(r"[\da-f]+_\(?(\d+)\)?")
_METRIC = {"m": "meter metre", "g": "gram", "l": "liter litre", "s": "second sec"}
_PREFIXES = {"": "", "k": "kilo", "c": "centi", "m": "milli"}
_UNIT_NAMES = [
    *"minute min,hour hr h,day,week,month,year yr,inch inche,foot feet ft,yard yd,mile mi".split(
        ","
    ),
    *"pound lb,ounce oz,gallon gal,dollar usd,cent,euro,degree deg,radian rad".split(","),
    *(
        " ".join([short + symbol, *(long + name for name in names.split())])
        for symbol, names in _METRIC.items()
        for short, long in _PREFIXES.items()
    ),
]
_UNITS = {name: names for names in _UNIT_NAMES for name in names.split()}


def unmarked(text: str) -> str:
    return _SPACE.sub(" ", _MARKUP.sub("", text)).strip()


def as_text(text: str) -> str:
    return unmarked(text).strip(". ").casefold()


def qualifiers(text: str) -> set[str]:
    """Words that make a value another one, or none: "not 4", "5 or more", "5 dozen"."""
    return {
        "".join(found).lower() for found in _QUALIFIER.findall(unmarked(text.replace("**", "")))
    }


def verdict_by_wording(answer: str, gold: str) -> bool | None:
    """None where it is for the values to decide."""
    answer, gold = plainly(answer), plainly(gold)
    if qualifiers(answer) - qualifiers(gold) or _hides_numbers(answer, gold):
        return False
    both = as_text(answer), as_text(gold)
    values = [bare(each.rpartition("=")[2]) for each in both]
    if any(groups := [_DIGIT_GROUPS.fullmatch(each) for each in values]):  # a date is no sum
        return all(groups) and _digit_groups(values[0]) == _digit_groups(values[1])
    given, wanted = map(_TIME.match, both)
    if given and wanted:  # as ratios, 2:30 would equal 1:15
        if given[1] != wanted[1] or {given[2], wanted[2]} >= {"a", "p"}:
            return False
        if given[0] == both[0] and wanted[0] == both[1]:
            return True
    first, second = map(_units, both)
    return None if first <= second or second <= first else False


def _hides_numbers(answer: str, gold: str) -> bool:
    """As in 4\\text{ or 5}."""
    hidden = count_numbers(" ".join(_IN_TEXT.findall(answer)))
    return hidden > 0 and count_numbers(answer) > max(1, count_numbers(gold))


def _digit_groups(text: str) -> list[str]:
    return [group.lstrip("0") for group in re.findall(r"\d+", text)]


def _units(text: str) -> set[str]:
    """The known ones, and a numeral's base. To leave one out is no mistake, but to change it is."""
    if base := _BASE.fullmatch(text):
        return {base[1]}
    words = re.findall(r"(?<![\\a-z])[a-z]+", text)
    found = (_UNITS.get(word) or _UNITS.get(word.removesuffix("s")) for word in words)
    return set(filter(None, found))
