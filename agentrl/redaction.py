"""Keeping secrets out of run folders, logs and the model's context.

One rule says what is a secret: a value that is given under a secret's name, as a recipe's key, as
a variable, or in text such as `--name value`, `name=value` and `Name: value`.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

BLANK = "<secret>"

_ALWAYS = re.compile(
    r"((api|access|secret|private)[_-]?keys?|password|passwd|authorization|credentials?|.secret"
    r"|(^|hf|api|auth|access)[_-]?token)$",
    re.IGNORECASE,
)
# A game may have a `secret` or a `key`, and a tokenizer a `think_token`.
_IF_OPAQUE = re.compile(r"(token|key|secret|cookie|auth)s?$", re.IGNORECASE)
_OPAQUE = re.compile(r"[\w.:/+=-]{16,}")
_SCHEME = r"(?:(?:Bearer|Basic|Token) )?"
_NAMED_IN_TEXT = re.compile(
    rf"(?<![\w-])(?P<name>[\w-]{{1,64}})(?P<link>[\"']?(?:=|: ?| )[\"']?{_SCHEME})"
    r"(?=(?P<value>[^\s&\"'<>$][^\s&\"']{0,4096}))",
    re.IGNORECASE,
)
_IN_URL = re.compile(r"(://[^/\s:@]{0,256}:)([^/\s]{1,1024})(?=@)|(://)([^/\s:@]{16,1024})(?=@)")
_SHORTEST = 8  # a placeholder such as "unused" would blank ordinary words
_seen: set[str] = set()
_distinctive: list[str] = []


def is_secret(name: str, value: str) -> bool:
    if _ALWAYS.search(name):
        return True
    if not (_IF_OPAQUE.search(name) and _OPAQUE.fullmatch(value := _bare(value))):
        return False
    return name.lower().endswith("token") or any(map(str.isdigit, value))


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy to store. What it blanks is from now on known to `redacted` and `for_the_model`."""

    def blank_named(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            inherits = _ALWAYS.search(name)
            return {k: blank_named(name if inherits else str(k), v) for k, v in value.items()}
        if isinstance(value, list):  # also [--api-key, KEY], and [Authorization, KEY]
            is_pair = len(value) == 2 and len(str(value[1])) >= 16 and not _ALWAYS.search(name)
            names = [str(n) if str(n).startswith("--") or is_pair else name for n in value]
            return [blank_named(*pair) for pair in zip([name, *names], value, strict=False)]
        if type(value) in (str, int) and is_secret(name, str(value)):
            _seen.add(_bare(str(value)))
            return BLANK
        return _blank_in_text(value, _seen) if isinstance(value, str) else value

    def blank_copies(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: blank_copies(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(blank_copies, value))
        return for_the_model(value) if isinstance(value, str) else value

    named = blank_named("", options)
    note_secrets()
    return dict(blank_copies(named) if _distinctive else named)


def note_secrets() -> None:
    """Those in the environment's variables, which a plugin may have set."""
    _distinctive[:] = [each for each in _known() if len(each) >= 16 or not each.isalpha()]


def redacted(message: str) -> str:
    """For other people's errors, which may quote the key that they were given."""
    return _blank_in_text(_blanking(_known(), message), set())


def for_the_model(text: str) -> str:
    """Without the known secrets, but for one that is a plain word: that may mean something else."""
    return _blanking(_distinctive, text)


def blanked_keys(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in blanked_keys(value))
        elif BLANK in str(value):
            yield key


def _bare(value: str) -> str:
    return re.sub(f"^{_SCHEME}", "", value, flags=re.IGNORECASE)


def _blank_in_text(text: str, found: set[str]) -> str:
    def in_url(match: re.Match[str]) -> str:
        before, secret = (str(group) for group in match.groups() if group is not None)
        if secret == BLANK or secret.startswith("${"):
            return match[0]
        found.add(secret)
        return before + BLANK

    text, pieces, done = _IN_URL.sub(in_url, text), [], 0
    for match in _NAMED_IN_TEXT.finditer(text):
        if match.start() >= done and _gives_a_secret(match):
            found.add(match["value"])
            pieces += [text[done : match.end()], BLANK]
            done = match.end("value")
    return "".join([*pieces, text[done:]])


def _gives_a_secret(match: re.Match[str]) -> bool:
    name, link, value = match["name"], match["link"], match["value"]
    if link[0] == " " and not name.startswith("--"):
        return name == "Bearer" and bool(_OPAQUE.fullmatch(value))
    if name.lower() == "key" and match.string[match.start() - 1] in "?&":
        return len(value) >= _SHORTEST
    is_all = match.start() == 0 and match.end("value") == len(match.string)
    may_be_prose = link == ": " and not is_all
    looks_random = len(value) >= _SHORTEST and any(map(str.isdigit, value))
    return is_secret(name, value) and (looks_random or not may_be_prose)


def _known() -> list[str]:
    return _spellings(frozenset(_seen), frozenset(os.environ.items()))


@lru_cache(maxsize=1)
def _spellings(seen: frozenset[str], variables: frozenset[tuple[str, str]]) -> list[str]:
    found = seen | {_bare(value) for name, value in variables if is_secret(name, value)}
    long_enough = {each for each in found if len(each) >= _SHORTEST and BLANK not in each}
    in_urls = {quote(each, safe="", errors="replace") for each in long_enough}
    return sorted(long_enough | in_urls, key=len, reverse=True)


def _blanking(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, BLANK)
    return text
