"""Many turns in little room: a lane of coloured cells for each episode, or for each estimator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from agentrl.episode import Episode, Turn
from agentrl.viewer.group_credit import Advantages, GroupCredit, Place
from agentrl.viewer.group_shape import GroupShape
from agentrl.viewer.shades import figure, largest_of, tone

_MAX_REPLY = 80


class Cell(NamedTuple):
    place: Place
    tone: str
    says: str
    state: int | None = None
    is_paid: bool = False
    is_largest: bool = False


class Fork(NamedTuple):
    lane: int
    turns: int


@dataclass(frozen=True)
class Lane:
    label: str
    cells: list[Cell]
    note: str = ""
    episode: Episode | None = None
    fork: Fork | None = None

    @property
    def has_untrained(self) -> bool:
        return any(cell.tone == "untrained" for cell in self.cells)


def largest_turns(shape: GroupShape, advantages: Advantages) -> list[Place]:
    """The trained turns whose advantage is farthest from 0."""
    sizes = {
        place: abs(advantages.turns[place].mean)
        for episode in shape.episodes
        for place, turn in shape.own_turns(episode)
        if turn.trained and place in advantages.turns
    }
    top = largest_of(sizes.values())
    return [place for place in sizes if top > 1e-9 and math.isclose(sizes[place], top)]


def group_lanes(shape: GroupShape, advantages: Advantages, largest: Place | None) -> list[Lane]:
    def cell(place: Place, turn: Turn) -> Cell:
        credit, state = advantages.turns.get(place), shape.states.get(place)
        facts = [
            credit and f"advantage {figure(credit.mean, '%+.2f')}",
            f"reward {figure(turn.reward)}",
            state and f"one of {state.turns} turns in its state",
            None if turn.trained else "not trained",
        ]
        says = f"episode {place[0]}, turn {place[1] + 1}: {', '.join(filter(None, facts))}"
        colour = tone(credit.mean, advantages.largest) if credit else "up0"
        return Cell(
            place,
            colour if turn.trained else "untrained",
            f"{says}\n{_start_of(turn.reply)}",
            state and state.number,
            is_paid=turn.reward > 1e-9,
            is_largest=place == largest,
        )

    lanes, numbers = [], {episode.index: n for n, episode in enumerate(shape.episodes)}
    for episode in shape.episodes:
        parent = shape.parent(episode)
        fork = Fork(numbers[parent.index], shape.shared_turns(episode)) if parent else None
        cells = [cell(*each) for each in shape.own_turns(episode)]
        label = f"{episode.role or 'episode'} {episode.index}"
        lanes.append(Lane(label, cells, episode=episode, fork=fork))
    return lanes


def episode_lanes(episode: Episode, credit: GroupCredit) -> list[Lane]:
    """An estimator's lane has its scale in the whole group, and any other lane its own."""

    def lane(label: str, values: Mapping[int, float], of: Advantages | None = None) -> Lane:
        largest, cells = of.largest if of else largest_of(values.values()), []
        for number, value in values.items():
            turn = episode.turns[number]
            says = f"turn {number + 1}: {label} {figure(value, '%+.3g')}\n{_start_of(turn.reply)}"
            colour = "untrained" if of and not turn.trained else tone(value, largest)
            cells.append(Cell((episode.index, number), colour, says))
        return Lane(label, cells, note=f"±{figure(largest, '%.2g')}")

    places = {number: (episode.index, number) for number in range(len(episode.turns))}
    lanes = [lane("reward", {n: turn.reward for n, turn in enumerate(episode.turns)})]
    for name, of in credit.advantages.items():
        means = {n: of.turns[place].mean for n, place in places.items() if place in of.turns}
        lanes.append(lane(name, means, of))
    truth = {n: credit.truth[at].advantage for n, at in places.items() if at in credit.truth}
    scores: dict[str, dict[int, float]] = {}
    for number, turn in enumerate(episode.turns):
        for name, score in turn.scores.items():
            scores.setdefault(name, {})[number] = score
    lanes += [lane("ground truth", truth), *(lane(*each) for each in scores.items())]
    return [each for each in lanes if each.cells]


def _start_of(reply: str) -> str:
    return reply if len(reply) <= _MAX_REPLY else f"{reply[:_MAX_REPLY]}…"
