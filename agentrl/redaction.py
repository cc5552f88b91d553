"""Keeping keys and tokens out of run folders and logs."""

import os
import re
from collections.abc import Mapping
from typing import Any

BLANK = "<secret>"

# Not a bare `secret`, which a game may have, nor a tokenizer's tokens.
_SECRET_NAME = re.compile(
    r"((api|access|secret|private)[_-]?key|password|passwd|authorization|credentials?|[_-]secret)$"
    r"|(^|[_-])(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!end_)(?<!stop_)(?<!start_)token$",
    re.IGNORECASE,
)
_IN_URL = re.compile(
    r"(://[^/\s:@]{0,256}:)[^/\s@]{1,1024}(?=@)"
    r"|([?&](?:api[_-]?key|key|token|access_token|password)=)[^&\s]+",
    re.IGNORECASE,
)
_SHORTEST = 8  # a placeholder such as "unused" would blank ordinary words
_seen: set[str] = set()


def without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy to store. What it blanks is from now on blanked by `redacted` too."""

    def clean(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return without_secrets(value)
        if isinstance(value, list):
            return [clean(name, item) for item in value]
        if not isinstance(value, str):
            return value
        if _SECRET_NAME.search(name):
            _seen.add(value.removeprefix("Bearer "))
            return BLANK
        return _without_credentials(value)

    return {name: clean(str(name), value) for name, value in options.items()}


def redacted(message: str) -> str:
    """For other people's errors, which may quote the key that they were given."""
    variables = {os.environ[name] for name in os.environ if _SECRET_NAME.search(name)}
    for secret in sorted(_seen | variables, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            message = message.replace(secret, BLANK)
    return _without_credentials(message)


def _without_credentials(text: str) -> str:
    return _IN_URL.sub(lambda match: (match[1] or match[2]) + BLANK, text)
