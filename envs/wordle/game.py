"""The rules and the score, with no text around them."""

from dataclasses import dataclass, field
from enum import StrEnum


class Foul(StrEnum):
    MALFORMED = "malformed"
    REPEATED = "repeated"
    UNLISTED = "unlisted"


def mark(guess: str, secret: str) -> str:
    """G, Y or X for each letter. Greens come first, and a letter of the secret counts once."""
    unused = [wanted for letter, wanted in zip(guess, secret, strict=True) if letter != wanted]
    marks = ""
    for letter, wanted in zip(guess, secret, strict=True):
        if letter == wanted:
            marks += "G"
        elif letter in unused:
            unused.remove(letter)
            marks += "Y"
        else:
            marks += "X"
    return marks


@dataclass
class Game:
    secret: str
    dictionary: tuple[str, ...] | None
    """None allows any five letters."""
    marks: dict[str, str] = field(default_factory=dict)
    turns: int = 0
    well_formed_turns: int = 0

    @property
    def won(self) -> bool:
        return self.secret in self.marks

    @property
    def fouls(self) -> int:
        return self.turns - len(self.marks)

    def play(self, guess: str | None, well_formed: bool) -> Foul | None:
        """A foul costs the turn too."""
        self.turns += 1
        self.well_formed_turns += well_formed
        if guess is None:
            return Foul.MALFORMED
        if guess in self.marks:
            return Foul.REPEATED
        if self.dictionary is not None and guess not in self.dictionary and guess != self.secret:
            return Foul.UNLISTED
        self.marks[guess] = mark(guess, self.secret)
        return None

    def score(self, penalty: float) -> dict[str, float]:
        """The reward's parts if the game ended now."""
        closeness = (
            0.2 * marks.count("G") + 0.1 * marks.count("Y") for marks in self.marks.values()
        )
        return {
            "correct": float(self.won),
            "partial": 0.0 if self.won else max(closeness, default=0.0),
            "length": 1 / self.turns if self.won else 0.0,
            "format": 0.2 * self.well_formed_turns / max(self.turns, 1),
            "penalty": 0.0 - penalty * self.fouls,
        }
