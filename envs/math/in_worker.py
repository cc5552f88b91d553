"""What runs in a grading process: math-verify has no bound on its time but to be killed."""

import logging
import re
import runpy
from functools import cache, lru_cache
from typing import Any

from math_verify import parse, verify

# Its own deadlines are off, and it would say so on every start.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_MARKED_LINE = re.compile(r"^[ \t*]*(?:####|(?:final )?answer[ *]*:|A:)[ \t*]*(.*\S)", re.I | re.M)
_LEADING_ZEROS = re.compile(r"\A0+(?=\d+\Z)")
_COMMAND = re.compile(r"\\(?:(?:text|begin|end)\{[^{}]*\}|[A-Za-z]+)")
_WORDS = re.compile(r"[A-Za-z]{2,}")


@lru_cache(maxsize=4096)  # short answers repeat within a group
def is_right(response: str, gold: str) -> bool:
    expected = _as_expression(gold)
    if not expected:
        raise ValueError(f"the gold answer {gold!r} is not one that math-verify can read")
    return bool(verify(expected, _final_answer(response), timeout_seconds=None))


def _final_answer(response: str) -> list[Any]:
    """The last marked line or box. With neither, math-verify looks for one in the whole text."""
    marked = [*_MARKED_LINE.finditer(response)][-1:]
    if not marked or response.rfind("\\boxed") >= marked[0].start():
        return _parse(response)
    line = marked[0][1].rstrip(".*")
    words = _WORDS.findall(_COMMAND.sub("", line))
    # Among words math-verify takes the last number, which would reward "17 or 18".
    if words and not {"or", "and"}.intersection(words):
        return _parse(line) or _as_expression(line)
    return _as_expression(line)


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
