"""A task's pages. Each holds one word of the answer, and says which of its links goes on."""

from typing import NamedTuple

import numpy as np

KINDS = {
    "animal": "ant bee cat dog elk fox hen owl".split(),
    "fruit": "apple date fig kiwi lemon mango pear plum".split(),
    "tool": "axe drill file hoe knife rake saw spade".split(),
}
WORDS = (
    "two three four five six seven".split(),
    "big small long short tall wide".split(),
    "old new worn clean dusty shiny".split(),
    "red blue green black white pink".split(),
    "tin glass clay oak steel stone".split(),
    "cups jugs bowls plates pots trays".split(),
)
"""The answer has one word from each of these, as in `the two big old red tin cups`."""
HOPS = len(WORDS)


class Fork(NamedTuple):
    links: tuple[str, ...]
    """One name of each kind."""
    kind: str
    right: str
    """The link of that kind. The others lead nowhere."""

    def __str__(self) -> str:
        return f"{self.kind}: {' '.join(self.links)}"


class Trail(NamedTuple):
    forks: list[Fork]
    """The first is in the question, and each other on the page that the one before leads to."""
    words: list[str]

    def page(self, hop: int) -> str:
        """What looking up the right link of fork number `hop` shows."""
        onward = self.forks[hop + 1] if hop + 1 < HOPS else "end"
        return f"{self.words[hop]}; {onward}"


def phrase(words: list[str]) -> str:
    return " ".join(["the", *words])


def draw_trail(rng: np.random.Generator) -> Trail:
    """No name is used twice, so a name stands for one page."""
    unused = {kind: rng.permutation(names).tolist() for kind, names in KINDS.items()}
    forks = []
    for _ in range(HOPS):
        links = {kind: names.pop() for kind, names in unused.items()}
        kind = list(links)[rng.integers(len(links))]
        forks.append(Fork(tuple(rng.permutation([*links.values()]).tolist()), kind, links[kind]))
    return Trail(forks, [words[rng.integers(len(words))] for words in WORDS])
