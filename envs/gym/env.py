"""A Gymnasium game, shown as text and played by naming its actions."""

import re
from collections.abc import Callable
from functools import partial
from io import StringIO
from typing import Annotated, Any

import gymnasium
from pydantic import NonNegativeFloat, StringConstraints, validate_call

from agentrl import Env, InputError, Prompt, register

from .colours import spell_colours
from .games import GAMES, Game

_PROMPT = "{{ rules }}\nEach turn, reply with one of: {{ actions | join(', ') }}.\n\n{{ board }}"
_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@register("gym")
class Gym(Env):
    """Any Gymnasium game with discrete actions and a text rendering, such as FrozenLake or Taxi."""

    task_files = "none"

    @validate_call
    def __init__(
        self,
        *,
        id: str = "FrozenLake-v1",
        options: dict[str, Any] | None = None,
        actions: list[_Name] | None = None,
        prompt: str = _PROMPT,
        penalty: NonNegativeFloat | None = None,
    ) -> None:
        self._game = _make(id, options or {})
        space = self._game.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise InputError(f"{id} has the actions {space}, which are not Discrete.")
        numbers = range(int(space.start), int(space.start + space.n))
        self._known = GAMES.get(type(self._game.unwrapped).__name__)
        about = self._known or Game(f"You are playing {id}.", tuple(map(str, numbers)))
        self._rules, self._names = about.rules, actions or list(about.actions)
        if not len(self._names) == len({name.lower() for name in self._names}) == len(numbers):
            raise InputError(f"{id} needs {len(numbers)} different names in `actions`.")
        self._numbers = dict(zip(map(str.lower, self._names), numbers, strict=True))
        longest_first = sorted(self._numbers, key=len, reverse=True)
        self._named = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first))})(?!\w)")
        self._prompt = Prompt(prompt, ["rules", "actions", "board"])
        self._penalty = 1 + _cost_of_the_worst_move(self._game) if penalty is None else penalty

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, _ = self._game.reset(seed=seed)
        self._turns = 0
        opening = self._prompt.render(rules=self._rules, actions=self._names, board=self._board())
        return opening, {"state": self._state}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._turns += 1
        # The game's own limit does not see the turns that name no action.
        out_of_turns = self._turns == getattr(self._game.spec, "max_episode_steps", None)
        named = self._named.findall(action.lower())
        if not named:
            hint = f"That is no action. Reply with one of: {', '.join(self._names)}."
            cost = 0.0 - self._penalty
            return hint, cost, False, out_of_turns, self._info({"penalty": cost}, won=False)
        self._state, reward, terminated, truncated, own = self._game.step(self._numbers[named[-1]])
        won = terminated and self._known is not None and self._known.has_won(self._game.unwrapped)
        info = self._info({"game": float(reward)}, won)
        if "is_success" in own:
            info["success"] = bool(own["is_success"])
        return self._board(), float(reward), terminated, truncated or out_of_turns, info

    def close(self) -> None:
        self._game.close()

    def _info(self, rewards: dict[str, float], won: bool) -> dict[str, Any]:
        return {"state": self._state, "rewards": rewards, "success": won if self._known else None}

    def _board(self) -> str:
        board: Any = self._game.render()
        text = board.getvalue() if isinstance(board, StringIO) else board
        if not isinstance(text, str):
            raise InputError(f"The game's render() must give text, got {text!r:.60}.")
        return spell_colours(text)


def _cost_of_the_worst_move(game: gymnasium.Env[Any, Any]) -> float:
    """From the transition table that Gymnasium's text games have: [state][action] to outcomes."""
    table = getattr(game.unwrapped, "P", None)
    moves = table.values() if isinstance(table, dict) else ()
    rewards = (outcome[2] for move in moves for outcomes in move.values() for outcome in outcomes)
    return -float(min(0, min(rewards, default=0)))


def _make(id: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    make: Callable[..., gymnasium.Env[Any, Any]] = partial(
        gymnasium.make, id, disable_env_checker=True
    )
    try:
        try:
            game = make(**options | {"render_mode": "ansi"})
        except (TypeError, gymnasium.error.Error) as error:
            if "render_mode" not in str(error):
                raise
            game = make(**options)  # its constructor takes none
        if "ansi" not in game.metadata.get("render_modes", ()):
            raise InputError(f"{id} has no text rendering (the render mode `ansi`).")
    except gymnasium.error.Error as error:
        raise InputError(f"{id}: {error}") from error
    game.unwrapped.render_mode = "ansi"
    return game
