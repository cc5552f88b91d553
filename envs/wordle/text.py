"""How guesses and feedback are spelled."""

import re
from typing import Literal

from agentrl import strip_reasoning

from .game import Foul
from .words import is_word

Format = Literal["tag", "bare"]

_TAG = re.compile(r"<guess>([^<]*)</guess>")
_BRACKETED_WORD = re.compile(r"\[([A-Za-z]{5})\]")


def spell_guess(word: str, format: Format) -> str:
    return f"<guess>[{word}]</guess>" if format == "tag" else word


def parse_guess(reply: str, format: Format) -> tuple[str | None, bool]:
    """The guess that counts, if any, and whether the reply is well formed."""
    answer = strip_reasoning(reply).strip()
    if format == "bare":
        return (answer.lower(), True) if is_word(answer) else (None, False)
    tags = [_BRACKETED_WORD.fullmatch(content.strip()) for content in _TAG.findall(answer)]
    words = [tag[1].lower() for tag in tags if tag]
    return (words[-1] if words else None), len(words) == 1


def spell_marks(guess: str, marks: str) -> str:
    return f"{' '.join(guess.upper())}\n{' '.join(marks)}"


def spell_foul(foul: Foul, format: Format) -> str:
    return {
        Foul.MALFORMED: f"That is no guess. Reply as in: {spell_guess('crane', format)}",
        Foul.REPEATED: "You have tried that word already.",
        Foul.UNLISTED: "That word is not in the list.",
    }[foul]


def spell_guesses_left(count: int) -> str:
    return f"You have {count} {'guess' if count == 1 else 'guesses'} left."
