"""The record that all parts share: an episode and its turns."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agentrl.errors import shortened
from agentrl.redaction import redacted
from agentrl.textfiles import valid_unicode

Split = Literal["train", "eval"]
FinishReason = Literal["stop", "length"]
ADVANTAGE_PART = "advantage/"
Choices = NDArray[np.integer[Any]]
"""The experts that tokens went through, by token, layer and choice."""
# By name, since an error leaves another process as text. The others are agent frameworks' own.
_MODELS_MISTAKE = re.compile(
    r"raised (ActionError|ModelBehaviorError|MaxTurnsExceeded|GraphRecursionError): "
)


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool, as the model wrote it."""

    id: str
    """The result's `tool_call_id` repeats it. Leave it empty to have the agent choose one."""
    name: str
    """The tool's name. The model may have made it up."""
    arguments: dict[str, Any]
    """The arguments by name. They have not been checked against the tool's schema."""
    error: str | None = None
    """Why the call could not be parsed, or None. A call with an error must not run."""


@dataclass(frozen=True)
class Message:
    """One message of a chat, as in `Message("user", "Hello.")`."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: str
    """The message's text."""
    tool_call_id: str | None = None
    """The id of the call that a `tool` message answers."""
    tool_calls: tuple[ToolCall, ...] = field(default=(), kw_only=True)
    """The calls that an `assistant` message makes."""

    @property
    def text(self) -> str:
        """The content, followed by a line for each call. It is meant for a person or a judge."""
        calls = (
            f"{c.name}({json.dumps(c.arguments, ensure_ascii=False)})" for c in self.tool_calls
        )
        return "\n".join(filter(None, [self.content, *calls]))


Observation = str | Sequence[Message]
"""What an environment shows the model: the text of a user message, or a list of messages."""


class Action(str):
    """What an environment's `step` receives. It is a `str`: the reply without its reasoning.

    Make one with `Action(text, tool_calls=())`.
    """

    tool_calls: tuple[ToolCall, ...]
    """The tool calls in the reply, in order."""
    reply: str
    """All that the model wrote, reasoning included, for rewards that judge the form."""
    reply_tokens: int
    """The length of `reply` in tokens."""
    reply_ids: list[int] | None
    """The sampled token ids, or None if there are none, as with an endpoint."""
    cut_off: bool
    """Whether a limit on tokens ended the reply, so that its last word may be half of one."""

    def __new__(cls, text: str, tool_calls: Iterable[ToolCall] = ()) -> Self:
        action = super().__new__(cls, text)
        action.tool_calls = tuple(tool_calls)
        # Until the AgentLoop sets them.
        action.reply, action.reply_tokens, action.cut_off = str(text), 0, False
        action.reply_ids = None
        return action


class Ending(StrEnum):
    """Why an episode ended. Each member equals its name in lower case, such as `"max_turns"`."""

    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    MAX_TURNS = "max_turns"
    CONTEXT_FULL = "context_full"
    FORFEITED = "forfeited"

    PROMPT_TOO_LONG = "prompt_too_long"
    ENV_ERROR = "env_error"
    ENV_TIMEOUT = "env_timeout"
    AGENT_ERROR = "agent_error"
    ENGINE_ERROR = "engine_error"
    JUDGE_ERROR = "judge_error"
    PLAYER_ERROR = "player_error"

    @property
    def failed(self) -> bool:
        """Whether the system failed, so that the reward says nothing about the model."""
        cuts = self.MAX_TURNS, self.CONTEXT_FULL
        return self not in (self.TERMINATED, self.TRUNCATED, *cuts, self.FORFEITED)


class VersionSpan(NamedTuple):
    """A stretch of sampled tokens, and the version of the weights that sampled it."""

    length: int
    version: int


class Parent(NamedTuple):
    """An episode of the same group, and how many of its turns another one repeats."""

    episode: int
    turns: int


class _TotalReward:
    """The total that was last set, plus what the parts have changed by since then.

    The parts need not add up to it, so it cannot simply be their sum.
    """

    def __get__(self, turn: Turn | None, owner: type) -> float:
        if turn is None:
            return 0.0
        total, parts = vars(turn)["_reward"]
        return float(total + (sum(turn.rewards.values()) - parts))

    def __set__(self, turn: Turn, total: float) -> None:
        vars(turn)["_reward"] = total, sum(turn.rewards.values())


@dataclass(kw_only=True)
class Turn:
    """One reply, and what the environment made of it.

    So that each token is stored once, the context is the first `kept` ids of the previous turn's
    context and reply, followed by `added_ids`.
    """

    observation: Observation
    """What the environment showed before the reply."""
    state: str | None = None
    """The environment's key for its state before the reply."""
    kept: int
    added_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    """The engine's, at temperature 1 with nothing truncated. Empty for a written reply."""
    versions: list[VersionSpan]
    finish_reason: FinishReason
    reply: str
    """The sampled text, reasoning included."""
    action: Action
    aside: bool = False
    """Whether the agent asked for this reply, which no environment then saw."""
    rewards: dict[str, float] = field(default_factory=dict)
    """Named parts of the reward. Change one, and `reward` follows."""
    reward: _TotalReward = _TotalReward()
    env_reward: float | None = field(default=None, repr=False, compare=False)
    """What `step` returned, if that is known."""
    info: dict[str, Any] = field(default_factory=dict)
    """What `step` returned with it, as JSON data."""
    verdict: str | None = None
    """What the judge wrote."""
    value: float | None = None
    advantage: float | None = None
    estimated_mean: float | None = field(default=None, repr=False, compare=False)
    """Of `columns["advantage"]`, if the estimator gave that. It is not stored."""
    trained: bool = True
    """If not, its reply is only context, and counts nowhere in the loss."""
    scores: dict[str, float] = field(default_factory=dict)
    """Named numbers about the turn, such as `kl`. They are stored."""
    columns: dict[str, Sequence[float]] = field(default_factory=dict)
    """Named numbers for each sampled token. They are stored, and a loss sees them.

    `advantage` takes the place of the turn's own, and any `advantage/NAME` is added to either.
    `weight` multiplies a token's loss.
    """
    answer: str = field(default="", repr=False, compare=False)
    """`reply` outside its reasoning. It is not stored."""
    previous: Turn | None = field(default=None, repr=False, compare=False)
    drawn_logprobs: list[float] | None = field(default=None, repr=False, compare=False)
    """The engine's, after temperature and truncation, where the loss needs them. Not stored."""
    routing: Choices | None = field(default=None, repr=False, compare=False)
    """The engine's, for `new_inputs`. It is not stored, being many times the size of the rest."""
    room: int | None = field(default=None, repr=False, compare=False)
    """The tokens that the recipe's limits left for the reply. It is not stored."""
    charges: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    """The parts of the reward that are for length and KL, and say nothing about the task."""

    def add_reward(self, reward: float, parts: Mapping[str, float]) -> None:
        """Add `reward` to the turn's total, and add `parts` to its named parts."""
        total = self.reward + reward
        self.rewards = self.rewards | {n: self.rewards.get(n, 0.0) + parts[n] for n in parts}
        self.reward = total

    def charge(self, name: str, amount: float) -> None:
        """It replaces an earlier charge of that name."""
        change, self.charges[name] = amount - self.charges.get(name, 0.0), amount
        self.add_reward(change, {name: change})

    def forget_credit(self) -> None:
        self.advantage = None
        self.columns = {n: of for n, of in self.columns.items() if n.split("/")[0] != "advantage"}

    @property
    def token_advantages(self) -> NDArray[np.float64]:
        """What its tokens are trained with."""
        own = self.columns.get("advantage", self.advantage or 0.0)
        total = np.full(len(self.sampled_ids), own, dtype=np.float64)
        for name, part in self.columns.items():
            if name.startswith(ADVANTAGE_PART):
                total += part
        return total

    @property
    def has_advantage(self) -> bool:
        """Whether any of its tokens has one other than 0."""
        return bool(self.token_advantages.any() if self.columns else self.advantage)

    @property
    def context_length(self) -> int:
        return self.kept + len(self.added_ids)

    @property
    def new_inputs(self) -> range:
        """The positions that predict its added and sampled tokens."""
        return range(max(self.kept - 1, 0), self.context_length + len(self.sampled_ids) - 1)

    @property
    def opens_row(self) -> bool:
        """Whether the context is anything but the previous turn's, extended."""
        previous = self.previous
        return previous is None or self.kept < previous.context_length + len(previous.sampled_ids)

    @property
    def context_ids(self) -> list[int]:
        """Exactly the ids that the engine was given."""
        pieces, wanted, turn = [self.added_ids], self.kept, self.previous
        while turn is not None and wanted:
            if wanted > turn.kept:
                pieces.append((turn.added_ids + turn.sampled_ids)[: wanted - turn.kept])
                wanted = turn.kept
            turn = turn.previous
        return [token for piece in reversed(pieces) for token in piece]

    @property
    def policy_version(self) -> int | None:
        """The oldest weights that sampled this turn; 0 is the starting model."""
        return min((span.version for span in self.versions), default=None)


@dataclass(kw_only=True)
class Episode:
    """One play of one task. The environment, its options, the task and the seed replay it."""

    env_id: str | None
    """None for a chat that was read from a file."""
    env_options: dict[str, Any] = field(default_factory=dict)
    member: str | None = None
    """Its environment's name in the recipe's `mix`, if there is one."""
    task: dict[str, Any] | None = None
    source: str | None = None
    """The task's `data_source`, or else its file's name."""
    seed: int
    split: Split
    step: int
    group: int
    """Shared by the episodes of one task, and unique among a split's tasks in a step."""
    index: int = 0
    """Its place in the group."""
    role: str | None = None
    """Which side it played, in a group whose episodes play each other."""
    parent: Parent | None = None
    """What it branched from, in a group whose episodes share their first turns."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas that its environment offered."""
    info: dict[str, Any] = field(default_factory=dict)
    """The rest of what `reset` returned, as JSON data."""
    turns: list[Turn] = field(default_factory=list)
    final_observation: Observation | None = None
    final_value: float | None = None
    """A critic's value after the last turn. It counts only if the episode was `truncated`."""
    ending: Ending = Ending.TERMINATED
    error: str | None = None
    success: bool | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    unsettled: bool = field(default=False, repr=False, compare=False)
    """A limit cut it, and neither its environment nor its group has yet said what that costs."""
    provoked: bool = field(default=False, repr=False, compare=False)
    """It failed in a way that its replies can cause, so its group may turn that into a forfeit."""
    is_scored: bool = field(default=False, repr=False, compare=False)

    @property
    def root(self) -> int:
        """The index of the episode that its tree grew from."""
        return self.index if self.parent is None else self.parent.episode

    def inherits(self, turn: int) -> bool:
        """Return whether the turn at this index is a copy from the episode's root."""
        return self.parent is not None and turn < self.parent.turns

    @property
    def acted_turns(self) -> list[Turn]:
        """Those that the environment saw."""
        return [turn for turn in self.turns if not turn.aside]

    @property
    def sampled_tokens(self) -> int:
        """Without those that it inherits."""
        return sum(len(t.sampled_ids) for n, t in enumerate(self.turns) if not self.inherits(n))

    @property
    def failed(self) -> bool:
        return self.ending.failed

    @property
    def reward(self) -> float:
        return math.fsum(turn.reward for turn in self.turns)


Group = list[Episode]


def played(groups: Iterable[Group]) -> list[Episode]:
    """The episodes that can be trained on."""
    return [ep for group in groups for ep in group if ep.turns and not ep.failed]


def played_turns(groups: Iterable[Group]) -> list[Turn]:
    return [turn for episode in played(groups) for turn in episode.turns]


def by_role(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """Only the episodes of one role are compared with each other."""
    parts = defaultdict(list)
    for episode in episodes:
        parts[episode.role].append(episode)
    return list(parts.values())


def copies_of_turns(episodes: Sequence[Episode]) -> list[list[tuple[int, int]]]:
    """For each turn that branches share, where it is: in which of `episodes`, and at which turn."""
    places = defaultdict(list)
    for number, episode in enumerate(episodes) if any(ep.parent for ep in episodes) else ():
        for turn in range(len(episode.turns)):
            owner = episode.root if episode.inherits(turn) else episode.index
            places[episode.group, owner, turn].append((number, turn))
    return [each for each in places.values() if len(each) > 1]


class EpisodeError(Exception):
    """Ends one episode as failed, and no other."""

    def __init__(self, ending: Ending, message: str, provoked: bool | None = None) -> None:
        super().__init__(shortened(redacted(valid_unicode(message))))
        self.ending = ending
        self.provoked = bool(_MODELS_MISTAKE.search(message)) if provoked is None else provoked
