"""What Gymnasium's own games say only in their documentation."""

from typing import NamedTuple


class Game(NamedTuple):
    rules: str
    actions: tuple[str, ...]
    penalty: float = 1.0
    """More than the worst move costs, so that silence does not pay."""


# By the class that a registered id builds. Each of them is won by a last move that pays.
GAMES = {
    "FrozenLakeEnv": Game(
        "Cross the frozen lake (F) from S to G, and avoid the holes (H). You are the red square.",
        ("left", "down", "right", "up"),
    ),
    "TaxiEnv": Game(
        "Drive the taxi to the passenger (blue), pick them up, and drop them off at the "
        "destination (magenta). The taxi is yellow when empty and green when full. | is a wall.",
        ("south", "north", "east", "west", "pickup", "dropoff"),
        penalty=11.0,
    ),
}
