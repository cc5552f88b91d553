"""What Gymnasium's own games say only in their documentation."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Game(NamedTuple):
    rules: str
    actions: tuple[str, ...]
    has_won: Callable[[Any], bool] = lambda game: True
    """Asked of the game once it has terminated."""


# By the class that a registered id builds.
GAMES = {
    "FrozenLakeEnv": Game(
        "Cross the frozen lake (F) from S to G, and avoid the holes (H). You are the red square.",
        ("left", "down", "right", "up"),
        lambda lake: bool(lake.desc.flat[lake.s] == b"G"),
    ),
    "TaxiEnv": Game(
        "Drive the taxi to the passenger (blue), pick them up, and drop them off at the "
        "destination (magenta). The taxi is yellow when empty and green when full. | is a wall.",
        ("south", "north", "east", "west", "pickup", "dropoff"),
    ),
    "CliffWalkingEnv": Game(
        "Walk to T, and do not step off the cliff (C). You are x.",
        ("up", "right", "down", "left"),
    ),
}
