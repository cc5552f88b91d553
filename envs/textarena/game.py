"""One TextArena game, kept apart from the other games in its process and from the network."""

import copy
import inspect
import pkgutil
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import nltk
import textarena
from textarena.envs.registration import ENV_REGISTRY
from textarena.wrappers import LLMObservationWrapper

from agentrl import InputError

from ..extras import refuse_unknown

_GLOBALS = threading.Lock()
_BEST = {"reason": "You chose the best button."}


class Game:
    def __init__(self, name: str, options: dict[str, Any], players: int, seed: int) -> None:
        self._random = random.Random(seed).getstate()
        with self._own_random():  # some games draw their puzzle in the constructor
            self._env = _make(name, options)
            self._env.reset(num_players=players, seed=seed)
        self.state = self._env.state
        self._pays_regret = name.startswith("Bandit-")
        self._hides_replies = any(
            issubclass(each, textarena.ObservationWrapper) and each is not LLMObservationWrapper
            for each in ENV_REGISTRY[name].default_wrappers or ()
        )

    def news(self) -> str:
        """What the player to move has not yet seen.

        The package's observation wrappers would repeat the history, which the chat holds already.
        """
        lines, echo = [], (self.state.current_player_id, textarena.ObservationType.PLAYER_ACTION)
        for sender, text, kind in self.state.get_current_player_observation():
            if self._hides_replies and kind == echo[1] and self.state.num_players > 1:
                continue  # as its wrapper would, since a reply may give away a secret move
            if sender == textarena.GAME_ID:
                lines.append(text)
            elif (sender, kind) != echo and isinstance(sender, int):  # a few garble their echo
                lines.append(f"[{self.state.role_mapping.get(sender, f'Player {sender}')}] {text}")
        return "\n".join(lines)

    def move(self, reply: str) -> tuple[bool, str | None]:
        """Whether the game is over, and the error if the reply broke the game's parser."""
        with self._own_random():
            try:
                return bool(self._env.step(reply)[0]), None
            except (ValueError, IndexError) as error:
                # As a failed episode, such a reply would escape training.
                return bool(self._env.step("")[0]), f"{type(error).__name__}: {error}"

    def result(self) -> tuple[dict[int, float], dict[int, dict[str, Any]]]:
        """Each player's reward, and the game's account of the ending."""
        rewards, accounts = self._env.close()
        if isinstance(rewards[0], str):  # four games swap an invalid move's reward and reason
            number = accounts[0]["reason"].removeprefix("Invalid Move: ")
            return {0: float(number)}, {0: accounts[0] | {"reason": f"Invalid Move: {rewards[0]}"}}
        if self._pays_regret and not accounts[0]["invalid_move"]:
            # Its test for the best button never holds, so the worst would earn the most.
            return {0: -rewards[0] or 1.0}, accounts if rewards[0] else {0: accounts[0] | _BEST}
        return rewards, accounts

    @contextmanager
    def _own_random(self) -> Iterator[None]:
        """The games seed the global `random`, and draw from it on every move."""
        with _GLOBALS:
            others = random.getstate()
            random.setstate(self._random)
            try:
                yield
            finally:
                self._random = random.getstate()
                random.setstate(others)


def _make(name: str, options: dict[str, Any]) -> Any:
    refuse_unknown("TextArena", "game", [name], ENV_REGISTRY)
    spec = ENV_REGISTRY[name]
    # The word games would ask nltk's server for their data in every episode.
    with patch.object(nltk, "download"):
        try:
            creator = spec.entry_point
            creator = pkgutil.resolve_name(creator) if isinstance(creator, str) else creator
            parameters = inspect.signature(creator).parameters
            if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
                refuse_unknown(name, "option", options, parameters)
            # Copied, since the registry hands the same lists to every game.
            return textarena.make(name, **copy.deepcopy(spec.kwargs | options))
        except SyntaxError as error:
            raise InputError(f"{name} needs Python 3.12 or newer ({error}).") from error
        except LookupError as error:
            if "nltk" not in str(error):
                raise
            raise InputError(
                f"{name} needs nltk's data. "
                "Run: python -m nltk.downloader words averaged_perceptron_tagger_eng"
            ) from error
