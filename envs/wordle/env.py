"""Wordle as an environment."""

import math
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt, validate_call

from agentrl import Env, InputError, Message, Observation, Prompt, register

from . import text
from .game import Game, mark
from .words import is_word, load_words, secrets

_RULES = str(Path(__file__).with_name("rules.jinja"))


@register("wordle")
class Wordle(Env):
    """Find a five-letter word from the marks on your guesses."""

    @validate_call
    def __init__(
        self,
        *,
        words: list[str] | str | int | None = None,
        guesses: PositiveInt = 6,
        reward: Literal["outcome", "stepwise"] = "outcome",
        penalty: NonNegativeFloat = 0.0,
        check_dictionary: bool = False,
        format: text.Format = "tag",
        prompt: str = _RULES,
        example_game: bool = False,
        scramble_feedback: bool = False,
    ) -> None:
        self._words = load_words(words)
        self._guesses = guesses
        self._stepwise = reward == "stepwise"
        self._penalty = penalty
        self._dictionary = self._words if check_dictionary else None
        self._format = format
        self._scramble_feedback = scramble_feedback
        rules = Prompt(prompt).render(
            words=self._words, guesses=guesses, example=text.spell_guess("crane", format)
        )
        self._opening: Observation = self._example_game(rules) if example_game else rules

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        task, split = (options or {}).get("task"), (options or {}).get("split", "train")
        secret = self._draw(secrets(self._words, split)) if task is None else task.get("answer")
        if not isinstance(secret, str) or not is_word(secret):
            raise ValueError(f"a task's `answer` must be a five-letter word, got {secret!r}")
        self._game = Game(secret.lower(), self._dictionary)
        self._possible = list(dict.fromkeys([*self._words, self._game.secret]))
        self._paid = self._game.score(self._penalty)
        gold = text.spell_guess(self._game.secret, self._format)
        return self._opening, {"state": self._state_key(), "gold_reply": gold}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        game = self._game
        guess, well_formed = text.parse_guess(action, self._format)
        foul = game.play(guess, well_formed)
        feedback = text.spell_foul(foul, self._format) if foul else self._reveal(str(guess))
        left = self._guesses - game.turns
        over = game.won or left == 0
        closing = "You won." if game.won else f"You lost. The word was {game.secret}."
        parts = self._pay() if over or self._stepwise else {}
        malformed = 1 - game.well_formed_turns / game.turns
        info = {
            "success": game.won,
            "state": self._state_key(),
            "rewards": parts,
            "metrics": {"fouls": game.fouls / game.turns, "malformed": malformed},
        }
        observation = f"{feedback}\n{closing if over else text.spell_guesses_left(left)}"
        return observation, math.fsum(parts.values()), over, False, info

    def on_cut(self, ending: str) -> tuple[float, dict[str, Any]]:
        """Each guess that is left counts as a foul, so that a limit is no way around penalties."""
        while self._game.turns < self._guesses:
            self._game.play(None, well_formed=False)
        parts = self._pay()
        return math.fsum(parts.values()), {"rewards": parts}

    def demonstrate(self, skill: float, rng: np.random.Generator) -> str:
        """With probability `skill` a word that fits all feedback, otherwise any untried word."""
        untried = [word for word in self._words if word not in self._game.marks]
        choices = (self._possible if rng.random() < skill else untried) or untried or self._words
        return text.spell_guess(choices[rng.integers(len(choices))], self._format)

    def _example_game(self, rules: str) -> list[Message]:
        """The rules, and a game won in two guesses that shows a small model the format."""
        words = secrets(self._words, "train")
        if len(words) < 2 or self._guesses < 2:
            raise InputError("example_game needs at least two words and two guesses.")
        miss, secret = words[:2]
        first = text.spell_marks(miss, mark(miss, secret))
        second = text.spell_marks(secret, mark(secret, secret))
        return [
            Message("user", rules),
            Message("assistant", text.spell_guess(miss, self._format)),
            Message("user", f"{first}\n{text.spell_guesses_left(self._guesses - 1)}"),
            Message("assistant", text.spell_guess(secret, self._format)),
            Message("user", f"{second}\nYou won.\n\n{rules}"),
        ]

    def _reveal(self, guess: str) -> str:
        marks = self._game.marks[guess]
        if self._scramble_feedback and not self._game.won:
            others = tuple(word for word in self._words if word != guess)
            marks = mark(guess, self._draw(others)) if others else marks
        self._possible = [word for word in self._possible if mark(guess, word) == marks]
        return text.spell_marks(guess, marks)

    def _pay(self) -> dict[str, float]:
        """What the score has gained since the last payment."""
        paid, self._paid = self._paid, self._game.score(self._penalty)
        return {name: value - paid[name] for name, value in self._paid.items()}

    def _state_key(self) -> str:
        """Equal whenever the same words are still possible, with as many guesses left."""
        digest = blake2b(" ".join(self._possible).encode(), digest_size=8).hexdigest()
        return f"{len(self._possible)} words {digest}, {self._guesses - self._game.turns} left"

    def _draw(self, words: tuple[str, ...]) -> str:
        return words[self.np_random.integers(len(words))]
