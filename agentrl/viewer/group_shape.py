"""How a group's turns belong together: by branching, and by state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agentrl.advantages.trajectory import trajectory_of
from agentrl.episode import Episode, Turn, by_role, played
from agentrl.viewer.group_credit import Place


class SharedState(NamedTuple):
    number: int
    turns: int


class GroupShape:
    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._by_index = {episode.index: episode for episode in episodes}
        self.episodes = self._in_tree_order()
        self.length = max(len(episode.turns) for episode in episodes)
        self.states = self._shared_states()
        """For each turn that began in the same state as another."""

    def parent(self, episode: Episode) -> Episode | None:
        """None too if that was not stored."""
        return None if episode.root == episode.index else self._by_index.get(episode.root)

    def shared_turns(self, episode: Episode) -> int:
        """How many of its first turns are shown, and trained, as its parent's."""
        parent = self.parent(episode)
        if episode.parent is None or parent is None or parent.failed:
            return 0
        return min(episode.parent.turns, len(parent.turns))

    def own_turns(self, episode: Episode) -> Iterator[tuple[Place, Turn]]:
        for number in range(self.shared_turns(episode), len(episode.turns)):
            yield (episode.index, number), episode.turns[number]

    def _in_tree_order(self) -> list[Episode]:
        """The latest branch comes first, so that no line to a parent crosses another's turns.

        The episodes of a role stand together, since they are compared with each other.
        """
        branches = defaultdict(list)
        for episode in sorted(self._by_index.values(), key=lambda ep: -self.shared_turns(ep)):
            branches[episode.root if self.parent(episode) else None].append(episode)
        ordered, waiting = dict[int, Episode](), branches[None][::-1]
        while waiting:
            episode = waiting.pop()
            ordered[episode.index] = episode
            waiting += reversed(branches[episode.index])
        return [ep for peers in by_role((ordered | self._by_index).values()) for ep in peers]

    def _shared_states(self) -> dict[Place, SharedState]:
        places = defaultdict(list)
        for episode in played([self.episodes]):
            states = trajectory_of(episode).states
            for place, _ in self.own_turns(episode):
                places[episode.role, states[place[1]]].append(place)
        shared = (each for each in places.values() if len(each) > 1)
        return {
            place: SharedState(number, len(each))
            for number, each in enumerate(shared, start=1)
            for place in each
        }
