"""How many tasks to start at once, so that one round of sampling gives a step its groups."""

import math
from typing import NamedTuple

_MEMORY = 0.75
"""The weight that the counts so far keep, each time a step begins to take tasks."""
_MARGIN = 1.5
"""Standard deviations. About one step in ten then needs more tasks than were started."""
_MOST_TRIES = 16
"""Where next to nothing is usable, this bounds what one round starts."""


def most_started(groups: int, tries: int) -> int:
    """At any rate."""
    return groups * min(tries, _MOST_TRIES)


class Demand(NamedTuple):
    """A likely range for the number of tasks that will be taken."""

    least: int
    most: int


class UsableRate(NamedTuple):
    """Counts of the groups that steps took, in which the recent ones weigh more."""

    usable: float = 0.0
    taken: float = 0.0

    def faded(self) -> "UsableRate":
        return UsableRate(self.usable * _MEMORY, self.taken * _MEMORY)

    def after(self, usable: int, taken: int) -> "UsableRate":
        return UsableRate(self.usable + usable, self.taken + taken)

    def demand(self, groups: int, tries: int) -> Demand:
        """Each of `groups` takes tasks until one is usable, or until it has had `tries`."""
        unusable = 1 - self.usable / self.taken if self.taken else 0.0
        # The chance of each further try gives the moments of that cut geometric distribution.
        chances = [unusable**failed for failed in range(min(tries, _MOST_TRIES))]
        mean = sum(chances)
        square = sum((2 * failed + 1) * chance for failed, chance in enumerate(chances))
        margin = _MARGIN * math.sqrt(groups * max(0.0, square - mean**2))
        least, most = round(groups * mean - margin), round(groups * mean + margin)
        return Demand(max(least, groups), min(most, most_started(groups, tries)))
