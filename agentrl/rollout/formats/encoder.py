"""Tokenizing a rendered chat so that only the template can produce control tokens.

A private copy of the tokenizer knows each control token under an unguessable alias, and not by its
spelling. Messages are escaped before rendering; afterwards the template's control tokens become
aliases, and the escaped ones become plain text again.
"""

import json
import math
import re
import secrets
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer

from agentrl.errors import InputError

_REPLY_SLOT = -1
"""The id of `reply_marker`."""
_CHUNK = 2**16
"""Characters. Tokenizing takes about 300 bytes for each."""


class ContextFullError(Exception):
    pass


class ChatEncoder:
    def __init__(self, tokenizer: Any, max_tokens: float = math.inf) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("model.path: the model needs a tokenizer.json (a fast tokenizer).")
        added: dict[int, AddedToken] = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        template = str(tokenizer.chat_template)
        self._control = {t.content: i for i, t in added.items() if _is_control(t, template)}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self._nonce = secrets.token_hex(12)
        self.reply_marker = f"{self._nonce}reply"
        longest_first = sorted(self._control, key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
        self._escaped = re.compile(rf"{self._nonce}e(\d+)z")
        self._spelling = {i: text for text, i in self._control.items()}
        self._unknown_id = tokenizer.unk_token_id

        plain = json.loads(tokenizer.backend_tokenizer.to_str())
        plain.update(added_tokens=[], truncation=None, padding=None, post_processor=None)
        self._copy = Tokenizer.from_str(json.dumps(plain))
        aliases = {i: self._aliased(i, token) for i, token in added.items()}
        aliases[_REPLY_SLOT] = AddedToken(self.reply_marker, normalized=False)
        self._copy.add_tokens(list(aliases.values()))
        self._real_id = {self._copy.token_to_id(t.content): i for i, t in aliases.items()}
        self._max_tokens = max_tokens

    def escape(self, text: str, markup: Collection[str] | None = None) -> str:
        """Keep `text` text. Given `markup`, those tokens stay, and all that are not special."""

        def hide(match: re.Match[str]) -> str:
            token = self._control[match[0]]
            stays = markup is not None and (token not in self.special_ids or match[0] in markup)
            return match[0] if stays else f"{self._nonce}e{token}z"

        return self._spelled.sub(hide, text)

    def encode(self, rendered: str) -> list[int]:
        count = 0
        for start in range(0, len(rendered) - _CHUNK, _CHUNK):
            # A cut adds a few tokens, so only twice the limit is certain.
            count += len(self._encode(rendered[start : start + _CHUNK])) - 100
            if count > 2 * self._max_tokens:
                raise ContextFullError(f"{len(rendered):,} characters fill rollout.max_context")
        return self._encode(rendered)

    def _encode(self, rendered: str) -> list[int]:
        text = self._spelled.sub(lambda match: self._alias(self._control[match[0]]), rendered)
        text = self._escaped.sub(lambda match: self._spelling[int(match[1])], text)
        ids = []
        for token in self._copy.encode(text).ids:
            if token in self._real_id:
                ids.append(self._real_id[token])
            elif token in self._spelling and token != self._unknown_id:
                # Some vocabularies reach a control token through ordinary merges.
                ids += [i for letter in self._spelling[token] for i in self.continuation(letter)]
            else:
                ids.append(token)
        return ids

    def continuation(self, rendered: str) -> list[int]:
        """The ids of text that follows other tokens; some tokenizers treat a beginning apart."""
        return self.encode(self.reply_marker + rendered)[1:]

    def _alias(self, token: int) -> str:
        return f"{self._nonce}t{token}z"

    def _aliased(self, token_id: int, token: AddedToken) -> AddedToken:
        if token.content not in self._control:
            return token
        alias = self._alias(token_id)
        return AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)


def _is_control(token: AddedToken, template: str) -> bool:
    """Qwen3's `<think>` and `<tool_call>` are not marked special. Added words are not control."""
    text = token.content
    in_template = text in template and bool(text.strip()) and not text.isalnum()
    is_markup = text.startswith("<") and text.endswith(">")
    return len(text) > 1 and (token.special or is_markup or in_template)
