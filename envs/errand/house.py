"""The house: its rooms, and the doors between them."""

from functools import cache

DIRECTIONS = {"north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}

# A room takes eight columns, and the door to its east two.
_PLAN = """\
attic   - gallery - study   - library
|                   |         |
bedroom - landing - parlour   chapel
|         |                   |
laundry   hall    - kitchen - pantry
|                   |         |
cellar  - porch   - garden  - shed
""".splitlines()
_WIDTH = 10


def _read_plan() -> dict[str, dict[str, str]]:
    rooms = [line.replace("-", "").split() for line in _PLAN[::2]]
    exits: dict[str, dict[str, str]] = {}
    for y, row in enumerate(rooms):
        for x, room in enumerate(row):
            exits[room] = {}
            for direction, (down, right) in DIRECTIONS.items():
                if 0 <= y + down < len(rooms) and 0 <= x + right < len(row):
                    column = _WIDTH * max(x, x + right) - 2 * abs(right)
                    if _PLAN[2 * y + down][column : column + 1].strip():
                        exits[room][direction] = rooms[y + down][x + right]
    return exits


EXITS = _read_plan()
"""For each room, the room that each of its doors leads to."""
PLAN = "\n".join(_PLAN)


@cache
def distances(goal: str) -> dict[str, int]:
    """The fewest moves from each room to `goal`."""
    moves, queue = {goal: 0}, [goal]
    for room in queue:
        for neighbour in EXITS[room].values():
            if neighbour not in moves:
                moves[neighbour] = moves[room] + 1
                queue.append(neighbour)
    return moves
