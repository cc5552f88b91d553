"""What an episode's tokens are coloured by, and what each says of itself."""

import math

from agentrl.episode import Episode
from agentrl.viewer.group_credit import Advantages
from agentrl.viewer.shades import figure, largest_of, shade, tone
from agentrl.viewer.tokens import Token

_ALWAYS = ("mask", "logprob", "advantage")


class TokenColours:
    def __init__(
        self, episode: Episode, advantages: Advantages, wanted: str | None, trained_from: int
    ) -> None:
        """The turns before `trained_from` were not trained in this episode."""
        self._turns, self._trained_from = episode.turns, trained_from
        self._credits = [advantages.turns.get((episode.index, n)) for n in range(len(self._turns))]
        columns = dict.fromkeys(name for turn in episode.turns for name in turn.columns)
        self._columns = [name for name in columns if name not in _ALWAYS]
        self.choices = [*_ALWAYS, *self._columns]
        self.by_token = any(credit and credit.tokens is not None for credit in self._credits)
        # Another episode of the group may lack the column that was chosen.
        self.chosen = wanted if wanted in self.choices else "advantage" if self.by_token else "mask"
        own = (each.largest_token for each in self._credits if each and each.trained)
        self.largest = largest_of(own) if self.by_token else advantages.largest
        if self.chosen in self._columns:
            chosen = (turn.columns.get(self.chosen, ()) for turn in self._turns)
            self.largest = largest_of(value for column in chosen for value in column)

    def look(self, token: Token) -> tuple[str, str]:
        """Its class, and its numbers in words."""
        if token.turn is None:
            return "masked", f"id {token.id}"
        turn, credit = self._turns[token.turn], self._credits[token.turn]
        numbers = {}
        if credit is not None:
            by_token = credit.tokens
            numbers["advantage"] = credit.mean if by_token is None else float(by_token[token.at])
        for name in self._columns:
            if token.at < len(column := turn.columns.get(name, ())):
                numbers[name] = column[token.at]
        is_trained = turn.trained and token.turn >= self._trained_from and numbers.get("weight", 1)
        facts = [f"id {token.id}", f"turn {token.turn + 1}"]
        facts += [] if token.logprob is None else [f"log-prob {token.logprob:.3f}"]
        facts += [f"{name} {figure(value, '%+.3f')}" for name, value in numbers.items()]
        facts += [] if is_trained else ["not trained here"]
        style = "masked"
        if self.chosen == "mask":
            style = "trained" if is_trained else style
        elif self.chosen == "logprob" and token.logprob is not None:
            style = f"doubt{max(1, shade(1 - math.exp(token.logprob), 1))}"
        elif self.chosen in numbers:
            is_left_out = not turn.trained or not numbers.get("weight", 1)
            style = "untrained" if is_left_out else tone(numbers[self.chosen], self.largest)
        return style, ", ".join(facts)
