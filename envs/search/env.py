"""Search as an environment."""

import re
from random import Random
from statistics import fmean
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt, validate_call

from agentrl import Action, Env, InputError, Prompt, Toolbox, ToolCall, register

from .apps import Apps
from .questions import KINDS, Question, ask
from .readers import FromShownPages, NotShownYetError
from .world import make_world

_PROMPT = "{{ question }}\nLook it up in my apps, then reply with the answer alone."
_RIGHT, _WRONG, _COST_OF_A_CALL = 4.0, -2.0, 0.01


@register("search")
class Search(Env):
    """Answer a question by searching a generated person's apps. It offers tools."""

    task_files = "none"

    @validate_call
    def __init__(
        self,
        *,
        levels: tuple[Literal[1, 2, 3, 4], ...] = (1, 2, 3, 4),
        kinds: list[str] | None = None,
        people: Annotated[int, Field(ge=4, le=400)] = 150,
        turns: PositiveInt = 16,
        reward: Literal["outcome", "stepwise"] = "outcome",
        prompt: str = _PROMPT,
    ) -> None:
        self._kinds = [name for name, kind in KINDS.items() if kind.level in levels]
        if not self._kinds or kinds == [] or not set(kinds or ()).issubset(self._kinds):
            raise InputError(f"levels {list(levels)} offer these kinds: {', '.join(self._kinds)}.")
        self._training_kinds = kinds or [name for name in self._kinds if not KINDS[name].held_out]
        self._kinds = kinds or self._kinds
        self._people, self._turns = people, turns
        self._stepwise = reward == "stepwise"
        self._prompt = Prompt(prompt, ["question"])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        split = (options or {}).get("split", "train")
        question: Question | None = None
        while question is None:
            # With the split in it, no seed gives an evaluation's world to training.
            world_seed = split.encode() + self.np_random.bytes(8)
            world, rng = make_world(world_seed, self._people), Random(b"question" + world_seed)
            self._kind = rng.choice(self._kinds if split == "eval" else self._training_kinds)
            question = ask(world, KINDS[self._kind], rng)
        self._question, self._apps = question, Apps(world)
        self._toolbox = Toolbox([self._apps.search])
        self._turn = 0
        self._call_scores: list[int] = []
        self._found: frozenset[str] = frozenset()
        info = {"tools": self._toolbox.schemas, "state": self._state_key()}
        return self._prompt.render(question=question.text), info | {"gold_reply": question.answer}

    async def step(  # type: ignore[override]
        self, action: str
    ) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._turn += 1
        results = await self._toolbox.run(getattr(action, "tool_calls", ()))
        self._call_scores += [-1 if result.failed else 1 for result in results]
        known, needed = self._found, self._question.needed
        self._found = needed.intersection(self._apps.shown_ids())
        has_answered = not results and not getattr(action, "cut_off", False)
        right = has_answered and _normalized(action) == _normalized(self._question.answer)
        over = not results or self._turn == self._turns

        # Wrong until answered, so that running into a rollout limit is no way out.
        parts = {"answer": _WRONG * (self._turn == 1) + (_RIGHT - _WRONG) * right}
        if self._stepwise:
            parts["found"] = len(self._found - known) / len(needed)
            parts["calls"] = 0.0 - _COST_OF_A_CALL * len(results)
        elif over:
            parts |= self._for_calls()
        group = "held_out_kinds" if self._question.kind.held_out else "trained_kinds"
        metrics = {f"success/{name}": float(right) for name in (self._kind, group)}
        info = {"success": right, "state": self._state_key(), "rewards": parts, "metrics": metrics}
        observation = results or ("Right." if right else f"Wrong: it is {self._question.answer}.")
        return observation, sum(parts.values()), over, False, info

    def on_cut(self, ending: str) -> tuple[float, dict[str, Any]]:
        parts = {} if self._stepwise else self._for_calls()
        return sum(parts.values()), {"rewards": parts}

    def demonstrate(self, skill: float, rng: np.random.Generator) -> Action:
        """With probability `skill` the right next move, otherwise a guess at the answer."""
        kind = self._question.kind
        if rng.random() >= skill:  # the answer to such a question in some other world
            other = ask(make_world(rng.bytes(8), self._people), kind, Random(rng.bytes(8)))
            return Action("unknown" if other is None else other.answer)
        try:
            return Action(str(kind.solve(FromShownPages(self._apps), self._question.subject)))
        except NotShownYetError as unread:
            arguments = (
                {"app": app, "query": query} | ({"page": page} if page > 1 else {})
                for app, query, page in unread.searches
            )
            return Action("", [ToolCall("", "search", each) for each in arguments])

    def _for_calls(self) -> dict[str, float]:
        scores = self._call_scores
        counted = [1] * (1 in scores) + [-1] * scores.count(-1)  # or padding would hide errors
        return {"tool_use": fmean(counted or [-1]), "calls": 0.0 - _COST_OF_A_CALL * len(scores)}

    def _state_key(self) -> str:
        """Equal whenever the same needed records have come to light in as many turns."""
        return " ".join([f"turn {self._turn}", *sorted(self._found)])


def _normalized(answer: str) -> str:
    """Case, quotes and a dollar sign do not matter. Signs, points and extra words do."""
    words = " ".join(answer.casefold().split()).rstrip(".\"'*` ").lstrip("\"'*` ").removeprefix("$")
    return re.sub(r"(?<=\d),(?=\d{3}\b)", "", words.removesuffix(" dollars"))
