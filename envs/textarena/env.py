"""A TextArena game as an environment."""

import json
from functools import cache
from typing import Any, Literal

from pydantic import JsonValue, validate_call

from agentrl import Env, InputError, register

from ..extras import require


@register("textarena")
class TextArena(Env):
    """A textarena game for one player or two, such as Sudoku-v0 or TicTacToe-v0."""

    task_files = "none"

    @validate_call
    def __init__(
        self, *, game: str, players: Literal[1, 2] = 1, options: dict[str, JsonValue] | None = None
    ) -> None:
        self._name, self._players, self._options = game, players, options or {}
        self.turn_roles = ("player0", "player1") if players == 2 else ()
        _check(game, players, json.dumps(self._options))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        from .game import Game

        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self._game = Game(self._name, self._options, self._players, seed)
        self._unreadable = 0
        return self._game.news(), self._whose_turn()

    def step(self, action: str) -> tuple[str, Any, bool, bool, dict[str, Any]]:
        is_over, error = self._game.move(str(action))
        self._unreadable += error is not None
        rewards, accounts = self._game.result() if is_over else ({}, {})
        earned = [rewards.get(player, 0.0) for player in range(self._players)]
        info: dict[str, Any] = {
            **self._whose_turn(),
            "success": self._by_role([reward >= 1 for reward in earned]),
            "metrics": {"unreadable": self._unreadable},
        }
        if error is not None:
            info["error"] = error
        if not is_over:
            return self._game.news(), self._by_role(earned), False, False, info
        info["metrics"]["invalid_move"] = float(any(of["invalid_move"] for of in accounts.values()))
        # Both roles get the last observation, and the news is one player's.
        news = None if self.turn_roles else self._game.news()
        ending = "\n".join(filter(None, [news, accounts[0].get("reason")]))
        return ending, self._by_role(earned), True, False, info

    def _whose_turn(self) -> dict[str, Any]:
        return (
            {"role": self.turn_roles[self._game.state.current_player_id]} if self.turn_roles else {}
        )

    def _by_role(self, values: list[Any]) -> Any:
        return dict(zip(self.turn_roles, values, strict=True)) if self.turn_roles else values[0]


@cache
def _check(name: str, players: int, options: str) -> None:
    """Starts one game, so that a wrong recipe is refused before a model is loaded."""
    require("textarena", "textarena>=0.7.4,<0.8")
    from textarena import SinglePlayerState

    from .game import Game

    try:
        game = Game(name, json.loads(options), players, seed=0)
    except InputError:
        raise
    except (AssertionError, ValueError) as error:
        problem = f"{name} does not start with env.options.players={players}: {error}"
        raise InputError(problem) from error
    if players == 1 and not isinstance(game.state, SinglePlayerState):
        raise InputError(f"{name} is not a game for one player. Set env.options.players=2.")
