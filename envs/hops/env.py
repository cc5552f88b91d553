"""Multi-hop search as an environment."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, validate_call

from agentrl import Env, register

from .trail import HOPS, WORDS, draw_trail, phrase

_RULES = """\
Find a phrase of six words. Each word is on a page of its own, before the semicolon. After it the \
page names a kind of thing and three links, and the link of that kind leads to the next page. \
Reply with a link alone to look it up; you may do so {calls} times. Then reply with "the" and the \
six words alone. The first links:

"""


@register("hops")
class Hops(Env):
    """Follow a trail of six pages, and give the phrase that they spell."""

    task_files = "none"

    @validate_call
    def __init__(self, *, calls: Annotated[int, Field(ge=HOPS)] = 8, rules: bool = True) -> None:
        self._calls = calls
        self._rules = _RULES.format(calls=calls) if rules else ""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        # With the split in it, no seed gives an evaluation's trail to training.
        is_eval = (options or {}).get("split") == "eval"
        rng = np.random.default_rng([is_eval, int(self.np_random.integers(2**63))])
        self._trail = draw_trail(rng)
        self._found = self._made = 0
        return f"{self._rules}{self._trail.forks[0]}", {"gold_reply": phrase(self._trail.words)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """One word is a look-up, while any are left. Any other reply is the answer."""
        words = action.strip().rstrip(".").lower().split()
        over = len(words) != 1 or self._made == self._calls
        won = " ".join(words) == phrase(self._trail.words)
        observation = ("right" if won else "wrong") if over else self._look_up(words[0])
        info = {"success": won, "metrics": {"pages": self._found}}
        return observation, float(won), over, False, info

    def on_cut(self, ending: str) -> tuple[float, dict[str, Any]]:
        return 0.0, {}

    def demonstrate(self, skill: float, rng: np.random.Generator) -> str:
        """With probability `skill` the right link, otherwise any of the last page's.

        It answers when it has every word or no call is left, and guesses the words it lacks.
        """
        if self._found < HOPS and self._made < self._calls:
            fork = self._trail.forks[self._found]
            return fork.right if rng.random() < skill else fork.links[rng.integers(len(fork.links))]
        guesses = [words[rng.integers(len(words))] for words in WORDS[self._found :]]
        return phrase(self._trail.words[: self._found] + guesses)

    def snapshot(self) -> tuple[int, int]:
        return self._found, self._made

    def restore(self, snapshot: Any) -> None:
        self._found, self._made = snapshot

    def _look_up(self, name: str) -> str:
        self._made += 1
        # A page opens only once a link to it has been shown, so that no guess skips a hop.
        known = [fork.right for fork in self._trail.forks[: self._found + 1]]
        page = "nothing"
        if name in known:
            page = self._trail.page(hop := known.index(name))
            self._found = max(self._found, hop + 1)
        return f"{page}; answer" if self._made == self._calls else page
