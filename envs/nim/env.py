"""Two players take stones from one pile in turns."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, validate_call

from agentrl import Env, register

_MOST = 3
_LEAST_PILE = _MOST + 2
_RULES = f"""\
You and your opponent take turns to take 1 to {_MOST} stones from a pile. Whoever takes the last \
stone wins. Any other reply loses, and so does taking more than is left. Each turn I say how many \
stones are left. Reply with the number that you take, and nothing else.

"""


@register("nim")
class Nim(Env):
    """Two players take 1 to 3 stones in turns, and whoever takes the last one wins."""

    task_files = "none"
    turn_roles = ("first", "second")

    @validate_call
    def __init__(
        self, *, stones: Annotated[int, Field(ge=_LEAST_PILE)] = 20, rules: bool = True
    ) -> None:
        """A pile starts with 5 to `stones` stones."""
        self._largest, self._rules = stones, _RULES if rules else ""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._pile = int(self.np_random.integers(_LEAST_PILE, self._largest + 1))
        self._moves = 0
        return self._next_turn()

    def step(self, action: str) -> tuple[str, Any, bool, bool, dict[str, Any]]:
        is_legal = action.strip() in map(str, self._legal_moves())
        if is_legal:
            self._pile -= int(action.strip())
        if self._pile and is_legal:
            self._moves += 1
            observation, info = self._next_turn()
            return observation, {}, False, False, info
        winner = self.turn_roles[(self._moves + (not is_legal)) % 2]
        rewards = {role: 1.0 if role == winner else -1.0 for role in self.turn_roles}
        success = {role: role == winner for role in self.turn_roles}
        info = {"success": success, "metrics": {"forfeit": not is_legal}}
        return f"The {winner} player wins.", rewards, True, False, info

    def demonstrate(self, skill: float, rng: np.random.Generator) -> str:
        """With probability `skill` the winning move, if there is one. Otherwise any legal move."""
        winning = self._pile % (_MOST + 1)
        return str(winning if winning and rng.random() < skill else rng.choice(self._legal_moves()))

    def _legal_moves(self) -> range:
        return range(1, min(_MOST, self._pile) + 1)

    def _next_turn(self) -> tuple[str, dict[str, Any]]:
        rules = self._rules if self._moves < len(self.turn_roles) else ""
        return f"{rules}{self._pile}", {
            "role": self.turn_roles[self._moves % 2],
            "state": self._pile,
        }
