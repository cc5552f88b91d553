"""Keeping keys and tokens out of run folders and logs."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

BLANK = "<secret>"

# Not a bare `secret`, which a game may have.
_SECRET_NAME = re.compile(
    r"((api|access|secret|private)[_-]?keys?|password|passwd|authorization|credentials?|.secret"
    r"|(^|hf|api|auth|access)[_-]?token)$",
    re.IGNORECASE,
)
# Under a name such as `github_token`, and unlike a tokenizer's `<think>`.
_OPAQUE = re.compile(r"[\w.:/+=-]{16,}")
_IN_URL = re.compile(
    r"(://[^/\s:@]{0,256}:)([^/\s]{1,1024})(?=@)"
    r"|(://)([^/\s:@]{16,1024})(?=@)"
    r"|([?&](?:api[_-]?key|key|token|access_token|password)=)([^&\s]{8,})",
    re.IGNORECASE,
)
_SHORTEST = 8  # a placeholder such as "unused" would blank ordinary words
_seen: set[str] = set()


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy to store. What it blanks is from now on blanked by `redacted` too."""

    def blank_named(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            inherits = _SECRET_NAME.search(name)
            return {k: blank_named(name if inherits else str(k), v) for k, v in value.items()}
        if isinstance(value, list):  # also a command line, as in [--api-key, KEY]
            flags = [str(item) if str(item).startswith("--") else name for item in [name, *value]]
            return [blank_named(flag, item) for flag, item in zip(flags, value, strict=False)]
        if type(value) in (str, int) and _is_secret(name, str(value)):
            _seen.add(str(value).removeprefix("Bearer "))
            return BLANK
        return _IN_URL.sub(_blank_in_url, value) if isinstance(value, str) else value

    def blank_copies(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: blank_copies(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(blank_copies, value))
        return _blanking(known, value) if isinstance(value, str) else value

    named, known = blank_named("", options), _known()
    return dict(blank_copies(named) if known else named)


def redacted(message: str) -> str:
    """For other people's errors, which may quote the key that they were given."""
    return _blanking(_known(), _IN_URL.sub(_blank_in_url, message))


def blanked_keys(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in blanked_keys(value))
        elif BLANK in str(value):
            yield key


def _is_secret(name: str, value: str) -> bool:
    is_token = name.lower().endswith("token") and _OPAQUE.fullmatch(value)
    return bool(is_token or _SECRET_NAME.search(name))


def _known() -> list[str]:
    found = _seen | {value for name, value in os.environ.items() if _is_secret(name, value)}
    return sorted((each for each in found if len(each) >= _SHORTEST), key=len, reverse=True)


def _blanking(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, BLANK)
    return text


def _blank_in_url(match: re.Match[str]) -> str:
    before, secret = (str(group) for group in match.groups() if group is not None)
    _seen.add(secret)
    return before + BLANK
