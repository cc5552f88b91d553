"""A TextArena game as an environment."""

import json
from functools import cache
from typing import Any

from pydantic import JsonValue, validate_call

from agentrl import Env, InputError, register

from ..extras import require


@register("textarena")
class TextArena(Env):
    """A one-player game of the textarena package, such as GuessTheNumber-v0 or Sudoku-v0."""

    task_files = "none"

    @validate_call
    def __init__(self, *, game: str, options: dict[str, JsonValue] | None = None) -> None:
        self._name, self._options = game, options or {}
        _check(game, json.dumps(self._options))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        from .game import Game

        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self._game = Game(self._name, self._options, players=1, seed=seed)
        self._unreadable = 0
        return self._game.news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_over, error = self._game.move(str(action))
        self._unreadable += error is not None
        info: dict[str, Any] = {"success": False, "metrics": {"unreadable": self._unreadable}}
        if error is not None:
            info["error"] = error
        if not is_over:
            return self._game.news(), 0.0, False, False, info
        rewards, accounts = self._game.result()
        info["success"] = rewards[0] >= 1
        info["metrics"]["invalid_move"] = float(accounts[0]["invalid_move"])
        ending = "\n".join(filter(None, [self._game.news(), accounts[0].get("reason")]))
        return ending, rewards[0], True, False, info


@cache
def _check(name: str, options: str) -> None:
    """Starts one game, so that a wrong recipe is refused before a model is loaded."""
    require("textarena", "textarena>=0.7.4,<0.8")
    from textarena import SinglePlayerState

    from .game import Game

    try:
        game = Game(name, json.loads(options), players=1, seed=0)
    except InputError:
        raise
    except (AssertionError, ValueError) as error:
        raise InputError(f"{name} does not start with one player: {error}") from error
    if not isinstance(game.state, SinglePlayerState):
        raise InputError(f"{name} is not a game for one player.")
