"""What runs in a grading process: math-verify has no bound on its time but to be killed."""

import logging
import re
import runpy
from functools import cache, lru_cache
from typing import Any

from math_verify import parse, verify

from .answers import marked_answer

# Its own deadlines are off, and it would say so on every start.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_LEADING_ZEROS = re.compile(r"\A0+(?=\d+\Z)")
_TEXT_MARKUP = re.compile(r"\\(?:text|textbf|mathrm)\b|[{}$]")


@lru_cache(maxsize=4096)  # short answers repeat within a group
def is_right(response: str, gold: str) -> bool:
    answer = marked_answer(response)
    if re.fullmatch(r"[a-z]{2,}", word := _as_text(gold)):  # as math, "on" would equal "no"
        return _as_text(response if answer is None else answer) == word
    expected = _as_expression(gold)
    if not expected:
        raise ValueError(f"the gold answer {gold!r} is not one that math-verify can read")
    given = _parse(response) if answer is None else _as_expression(answer)
    return bool(verify(expected, given, timeout_seconds=None))


def _as_text(answer: str) -> str:
    return _TEXT_MARKUP.sub("", answer).strip(". \n").casefold()


def _as_expression(text: str) -> list[Any]:
    text = _LEADING_ZEROS.sub("", text.strip())
    is_delimited = re.search(r"(?<!\\)\$.*\$|\\boxed|\\[\[(]", text, re.S)
    return _parse(text if is_delimited else f"\\boxed{{{text}}}") or _parse(text)


def _parse(text: str) -> list[Any]:
    return list(parse(text, parsing_timeout=None))


def easyr1_reward(target: str, sample: dict[str, Any]) -> Any:
    path, _, name = target.rpartition(":")
    module = _module(path)
    kind = module.get("REWARD_TYPE", "batch")
    if kind not in ("batch", "sequential"):
        raise ValueError(f"REWARD_TYPE must be batch or sequential, got {kind!r}")
    return module[name]([sample])[0] if kind == "batch" else module[name](sample)


@cache
def _module(path: str) -> dict[str, Any]:
    return runpy.run_path(path)
