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
    r"((api|access|secret|private|account)[_-]?keys?|passw(or)?d|passphrase|authorization|.secret"
    r"|credentials?|(^|hf|api|auth|access)[_-]?token|(?<![a-z])(db|user)_pass)(_?\d+)?$",
    re.IGNORECASE,
)
# A game may have a `secret` or a `key`, and a tokenizer a `think_token`.
_IF_OPAQUE = re.compile(
    r"(token|key|secret|cookie|auth|session(_?id)?|(?<![a-z])(pat|pwd|pass))s?(_?\d+)?$",
    re.IGNORECASE,
)
_OPAQUE = re.compile(r"(?!.*\.[a-z]\w{1,6}$|/)[\w.:/+=-]{16,}")  # and no file's name
_SCHEME = r"(?:(?:Bearer|Basic|Token) )?"
_NAMED_IN_TEXT = re.compile(
    r"(?<![\w-])(?P<name>[\w-]{1,64})"
    rf"(?P<link>(?:[\"']? {{0,8}}[=:] {{0,8}}| {{1,8}})(?P<quote>[\"'])?{_SCHEME})"
    r"(?=(?P<value>[^\s&;\"'<>${=:](?(quote)[^\"'\n]|[^\s&;\"']){0,4096}))",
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
    named = _blank_named("", options, _seen)
    note_secrets()
    return dict(_blank_copies(named) if _distinctive else named)


def without_named_secrets(data: Mapping[str, Any]) -> dict[str, Any]:
    """Likewise for what an environment reports. A false alarm there must not blank its text."""
    return dict(_blank_named("", data, set()))


def _blank_named(name: str, value: Any, found: set[str]) -> Any:
    if isinstance(value, Mapping):
        names = {key: _name_within(name, str(key)) for key in value}
        if isinstance(value.get("name"), str) and "value" in value:
            names["value"] = _name_within(name, value["name"])
        return {key: _blank_named(names[key], item, found) for key, item in value.items()}
    if isinstance(value, list):
        before = zip([None, *value], value, strict=False)
        return [_blank_named(_name_after(name, *two, len(value)), two[1], found) for two in before]
    if type(value) in (str, int) and is_secret(name, str(value)):
        found.add(_bare(str(value)))
        return BLANK
    is_searched = isinstance(value, str) and not name.endswith("prompt")  # that is for the model
    return _blank_in_text(value, found) if is_searched else value


def _blank_copies(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _blank_copies(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_blank_copies, value))
    return for_the_model(value) if isinstance(value, str) else value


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


def _name_within(outer: str, own: str) -> str:
    """All that is in `credentials` is one, and what is in `tokens` may be."""
    if _ALWAYS.search(outer):
        return outer
    return outer if _IF_OPAQUE.search(outer) and not _ALWAYS.search(own) else own


def _name_after(outer: str, before: object, item: object, length: int) -> str:
    """Of a list's item, as in [--api-key, KEY], [Authorization, KEY] and `auth: [user, KEY]`."""
    if before is not None and length == 2 and outer.lower() == "auth":
        return "password"
    is_pair = before is not None and length == 2 and len(str(item)) >= 16
    return _name_within(outer, str(before)) if str(before).startswith("--") or is_pair else outer


def note_variable(name: str) -> None:
    """One that a recipe reads holds a secret, under any name, if its value looks like a key."""
    value = _bare(os.environ.get(name, ""))
    has_mixed_case = value not in (value.lower(), value.upper())
    if re.fullmatch(r"[\w+=-]{16,}", value) and (has_mixed_case or re.search(r"\d", value)):
        _seen.add(value)


def _bare(value: str) -> str:
    return re.sub(f"^{_SCHEME}", "", value.strip(), flags=re.IGNORECASE)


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
    text, start, end = match.string, match.start(), match.end("value")
    is_assigned = "=" in link or ":" in link
    if not (is_assigned or name.startswith("--")):
        return name == "Bearer" and bool(_OPAQUE.fullmatch(value))
    before, after = text[max(start - 1, 0) : start], text[end : end + 80]
    if name.lower() == "key" and before in ("?", "&"):
        return len(value) >= _SHORTEST
    # A sentence goes on with a word, where settings go on with another setting.
    is_prose = (
        is_assigned and before.isspace() and not re.match(r"[\"']?($|[;&]|\s+(-|\w+=))", after)
    )
    looks_random = len(value) >= _SHORTEST and any(map(str.isdigit, value))
    may_be_prose = is_prose or (link.strip() == ":" and bool(before or after))
    return is_secret("password" if name == "Pwd" else name, value) and (
        looks_random or not may_be_prose
    )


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
