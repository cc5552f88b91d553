"""An episode's tokens as text, row by row as the trainer gets them."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from agentrl.episode import Episode
from agentrl.viewer.episode_index import Stamp, stamp

_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    """A character that spans several tokens belongs to the last of them."""
    turn: int | None = None
    """The turn that sampled it in this row, counted from 0. None for context."""
    at: int = 0
    """Its place in that turn's reply."""
    logprob: float | None = None


@dataclass(frozen=True)
class Row:
    kept: int
    """How many tokens it shares with the start of the row before."""
    tokens: list[Token]
    """Only those after them: spelling each row whole would be quadratic in the turns."""


def find_tokenizer(exported: Path, model_path: str | None) -> Tokenizer | None:
    """The run's own, or its starting model's if that is on this machine. Nothing is downloaded."""
    files = [exported / _FILE]
    if model_path is not None:
        files.append(Path(model_path).expanduser() / _FILE)
        with suppress(ValueError):  # it is no name on the hub
            if isinstance(cached := try_to_load_from_cache(model_path, _FILE), str):
                files.append(Path(cached))
    return next(filter(None, (_load(file, stamp(file)) for file in files)), None)


def token_rows(episode: Episode, tokenizer: Tokenizer | None) -> list[Row]:
    def text(token: int) -> str:
        return f"{token} " if tokenizer is None else stream.step(tokenizer, token) or ""

    rows: list[Row] = []
    for number, turn in enumerate(episode.turns):
        if turn.opens_row:
            rows.append(Row(turn.kept, []))
            stream = DecodeStream(skip_special_tokens=False)
        rows[-1].tokens.extend(Token(token, text(token)) for token in turn.added_ids)
        sampled = zip_longest(turn.sampled_ids, turn.logprobs)  # a written reply has no log-probs
        for at, (token, logprob) in enumerate(sampled):
            rows[-1].tokens.append(Token(token, text(token), number, at, logprob))
    return [row for row in rows if row.tokens]


def replies(rows: list[Row]) -> dict[int | None, list[Token]]:
    """The tokens that each turn sampled."""
    by_turn = defaultdict(list)
    for token in (token for row in rows for token in row.tokens):
        by_turn[token.turn].append(token)
    return by_turn


@lru_cache(maxsize=8)
def _load(file: Path, stamp: Stamp | None) -> Tokenizer | None:
    try:
        return Tokenizer.from_file(str(file))
    except Exception:  # the library raises nothing narrower
        return None
