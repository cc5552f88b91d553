"""The work that both sides do, and what each reports of it."""

import json
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from agentrl_envs.wordle import Wordle
from agentrl_envs.wordle.words import load_words

from agentrl import Env, Observation

LEARNING_RATE = 1e-6
_HINT = (
    "Use the marks to rule words out, never repeat a guess, and write nothing but the guess "
    "itself, please."
)

Step = tuple[str, float, bool, bool, dict[str, Any]]


def _tiebreak(action: str) -> float:
    """An untrained model's episodes all earn the same, and AgentRL would skip their groups."""
    return 0.01 * random.Random(str(action)).random()


class Game(Wordle):  # type: ignore[misc]
    """The shipped Wordle. Its 24 words and a hint make a prompt of 174 tokens, the same for all."""

    def __init__(self, turns: int) -> None:
        super().__init__(words=list(load_words(None)[::39][:24]), guesses=turns)

    def reset(self, **arguments: Any) -> tuple[str, dict[str, Any]]:
        rules, info = super().reset(**arguments)
        return f"{rules}\n{_HINT}", info

    def step(self, action: str) -> Step:
        observation, reward, over, truncated, _ = super().step(action)
        return observation, reward + _tiebreak(action), over, truncated, {}


class ToolUse(Env):
    """A manual of tools, and a made-up result for whatever the model replies."""

    def __init__(self, turns: int) -> None:
        self._left = turns

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        things = "mail contact event file order ticket invoice note task product customer".split()
        verbs = "find list create update delete".split()
        manual = "\n".join(
            f"{verb}_{thing}(query: str, limit: int): {verb} each {thing} that matches the query, "
            "newest first. Returns a JSON list of records, or an error."
            for thing in things
            for verb in verbs
        )
        return f"You have these tools.\n{manual}\nWhen is invoice {(seed or 0) % 900} due?", {}

    def step(self, action: str) -> Step:
        self._left -= 1
        numbers = random.Random(action)
        records = [{"id": numbers.randint(100, 999), "status": "open"} for _ in range(3)]
        return json.dumps(records), _tiebreak(action), not self._left, False, {}


@dataclass(frozen=True)
class Workload:
    env: type[Game | ToolUse]
    tasks: int
    group_size: int
    turns: int
    reply_tokens: int
    """Of every reply: both sides sample on past the token that would end it."""

    @property
    def episodes(self) -> int:
        return self.tasks * self.group_size

    @property
    def sampled_tokens(self) -> int:
        return self.episodes * self.turns * self.reply_tokens


WORKLOADS = {
    "wordle": Workload(Game, 2, 8, turns=6, reply_tokens=16),
    "single": Workload(Game, 2, 8, turns=1, reply_tokens=32),
    "tools": Workload(ToolUse, 1, 8, turns=4, reply_tokens=32),
}


@dataclass(frozen=True)
class Measured:
    """One training step of one side."""

    seconds: float
    """By the wall clock, from the end of the step before."""
    sampling_seconds: float
    prefilled_tokens: int
    sampled_tokens: int
    forward_tokens: int
    """Those that went through the layers with gradients, padding apart."""
    trained_tokens: int
    grad_norm: float
    peak_bytes: int

    def append_to(self, file: Path) -> None:
        with file.open("a") as lines:
            print(json.dumps(asdict(self)), file=lines)

    @classmethod
    def all_in(cls, file: Path) -> list["Measured"]:
        return [cls(**json.loads(line)) for line in file.read_text().splitlines()]
