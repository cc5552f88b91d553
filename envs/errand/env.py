"""The errand as an environment."""

from typing import Any

import numpy as np
from pydantic import PositiveInt, validate_call

from agentrl import Env, register

from .house import EXITS, PLAN, distances

_STOPS = ("kitchen", "bedroom", "study")
_CARRIED = ("", "key", "letter", "done")
"""What an observation starts with, by the number of stops made."""
_STARTS = tuple(room for room in EXITS if room not in _STOPS)
_RULES = """\
Fetch the key from the kitchen, use it to get the letter from the bedroom, and take that to the \
study. Walking into the room is enough. You have {turns} turns. North is up:

{plan}

Each turn I name what you carry, if anything, and your room. Reply with one word: north, south, \
west or east.

"""


@register("errand")
class Errand(Env):
    """Walk through a house to fetch a key, then a letter, and deliver it."""

    task_files = "none"

    @validate_call
    def __init__(self, *, turns: PositiveInt = 32, rules: bool = True) -> None:
        self._turns = turns
        self._rules = _RULES.format(turns=turns, plan=PLAN) if rules else ""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._room = _STARTS[self.np_random.integers(len(_STARTS))]
        self._stops = self._turn = 0
        return self._rules + self._view(), {"state": self._view()}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._turn += 1
        self._room = EXITS[self._room].get(action.strip().rstrip(".").lower(), self._room)
        self._stops += self._room == _STOPS[self._stops]
        won = self._stops == len(_STOPS)
        info = {"success": won, "state": self._view(), "metrics": {"stops": self._stops}}
        return self._view(), float(won), won or self._turn == self._turns, False, info

    def on_cut(self, ending: str) -> tuple[float, dict[str, Any]]:
        return 0.0, {}

    def demonstrate(self, skill: float, rng: np.random.Generator) -> str:
        """With probability `skill` a door on a shortest way, otherwise any door of the room."""
        exits, away = EXITS[self._room], distances(_STOPS[self._stops])
        nearer = [door for door, room in exits.items() if away[room] < away[self._room]]
        doors = nearer if rng.random() < skill else list(exits)
        return doors[rng.integers(len(doors))]

    def snapshot(self) -> tuple[str, int, int]:
        return self._room, self._stops, self._turn

    def restore(self, snapshot: Any) -> None:
        self._room, self._stops, self._turn = snapshot

    def _view(self) -> str:
        """Also the state key. It leaves out the turn, so that visits at other times are equal."""
        return f"{_CARRIED[self._stops]} {self._room}".lstrip()
