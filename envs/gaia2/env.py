"""GAIA2's search split as an environment."""

import importlib.util
import json
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from pydantic import PositiveInt, validate_call

if importlib.util.find_spec("are") is None:
    raise ImportError(
        "gaia2 runs in a Python of its own. Run `make are`, then set env.runs_in=process and "
        "env.python=.venv-are/bin/python."
    )

from .judge import JudgeModel
from .simulation import Simulation, episode_folder
from .tools import Tools

_RIGHT, _WRONG, _COST_OF_A_CALL = 4.0, -2.0, 0.01


class Gaia2:
    """Answer a GAIA2 search question with the tools of a person's apps, in Meta's ARE."""

    @validate_call
    def __init__(
        self,
        *,
        judge_url: str,
        judge_model: str,
        judge_api_key: str | None = None,
        apps: list[str] | None = None,
        turns: PositiveInt = 16,
        max_result_characters: PositiveInt = 8000,
    ) -> None:
        self._judge = JudgeModel(judge_url, judge_model, judge_api_key)
        self._apps, self._turns_left = apps, turns
        self._max_result_characters = max_result_characters
        self._call_scores: list[int] = []
        self._folders = ExitStack()

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        scenario = (options["task"] or {}).get("data")
        if scenario is None:
            raise ValueError("gaia2 needs task files that hold each scenario under `data`")
        text = scenario if isinstance(scenario, str) else json.dumps(scenario)
        self._folders.enter_context(episode_folder())
        self._simulation = Simulation(text, self._judge)
        tools = self._simulation.tools()
        present = {tool.app_name for tool in tools}
        if unknown := set(self._apps or ()) - present:
            raise ValueError(f"apps: the scenario has no {sorted(unknown)}, only {sorted(present)}")
        offered = [tool for tool in tools if self._apps is None or tool.app_name in self._apps]
        self._tools = Tools(offered, self._max_result_characters)
        # Not in a system message: that precedes the schemas, which scenarios share as a prefix.
        opening = f"{self._simulation.date}\n\n{self._simulation.question}"
        return opening, {"tools": self._tools.schemas()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._turns_left -= 1
        # Wrong until answered, so that running into a rollout limit is no way out.
        charge = 0.0 if self._call_scores else _WRONG
        results = []
        for call in action.tool_calls:
            text, fine = self._tools.run(call)
            self._simulation.tick()
            self._call_scores.append(1 if fine else -1)
            results.append({"role": "tool", "content": text, "tool_call_id": call.id})
        if results and self._turns_left:
            return results, charge, False, False, {"success": False, "rewards": {"answer": charge}}
        has_answered = not results and bool(action.strip()) and not action.cut_off
        right = has_answered and self._simulation.is_right(str(action))
        parts = {"answer": charge + (_RIGHT - _WRONG) * right} | self._for_calls()
        info = {"success": right, "rewards": parts}
        return results or ("Right." if right else "Wrong."), sum(parts.values()), True, False, info

    def on_cut(self, ending: str) -> tuple[float, dict[str, Any]]:
        parts = self._for_calls()
        return sum(parts.values()), {"rewards": parts}

    def close(self) -> None:
        self._folders.close()
        self._judge.close()

    def _for_calls(self) -> dict[str, float]:
        scores = self._call_scores
        counted = [1] * (1 in scores) + [-1] * scores.count(-1)  # or padding would hide errors
        return {"tool_use": fmean(counted or [-1]), "calls": 0.0 - _COST_OF_A_CALL * len(scores)}
