"""Programming as an environment: try things in a sandbox, then hand in a program."""

import re
import textwrap
from random import Random
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, validate_call

from agentrl import Action, Env, Prompt, Toolbox, register

from ..sandbox import SandboxOptions, python_tool, shell_tool
from .hidden_tests import column, grade, read_tests
from .problems import Problem, generate

_PROMPT = "{{ problem }}\nGive your final program in a ```python block."
_TOOLS = {"python": python_tool, "shell": shell_tool}
_FENCE = re.compile(r"```([^\s`]*)[ \t\r]*$", re.MULTILINE)


@register("code")
class Code(Env):
    """Write a Python program that passes hidden tests."""

    task_files = "both"

    @validate_call
    def __init__(
        self,
        *,
        tools: tuple[Literal["python", "shell"], ...] = (),
        prompt: str = _PROMPT,
        grading_seconds: PositiveFloat = 30,
        sandbox: SandboxOptions | None = None,
    ) -> None:
        self._grading_seconds = grading_seconds
        self._prompt = Prompt(prompt, ["problem"])
        self._sandbox = (sandbox or SandboxOptions()).make()
        self._toolbox = Toolbox(_TOOLS[name](self._sandbox) for name in tools)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        task, split = (options or {}).get("task"), (options or {}).get("split", "train")
        self._problem: Problem | None = None
        if task is None:
            self._problem = generate(Random(self.np_random.bytes(8)), split)
            task = {"prompt": self._problem.question, "tests": self._problem.tests}
        if not task.get("prompt") or (tests := column(task, "tests")) is None:
            raise ValueError(f"a task needs a `prompt` and `tests`; this has {', '.join(task)}")
        self._tests = read_tests(tests)
        if isinstance(opening := task["prompt"], str):  # messages bring their instructions
            opening = self._prompt.render(problem=opening)
        return opening, {"tools": self._toolbox.schemas}

    async def step(  # type: ignore[override]
        self, action: str
    ) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = action if isinstance(action, Action) else Action(action)
        if action.tool_calls:
            return await self._toolbox.run(action.tool_calls), 0.0, False, False, {"success": False}
        await self._sandbox.close()
        program = None if action.cut_off else _last_program(action)
        info = await grade(program, self._tests, self._sandbox.options, self._grading_seconds)
        passed = info["success"]
        return "Passed." if passed else "Failed.", float(passed), True, False, info

    async def close(self) -> None:  # type: ignore[override]
        await self._sandbox.close()

    def demonstrate(self, skill: float, rng: np.random.Generator) -> Action:
        """A right program with probability `skill`, or else one that is off by one."""
        if self._problem is None:
            raise NotImplementedError("the teacher knows generated problems only: use sft.chats")
        slip = "" if rng.random() < skill else " + 1"
        return Action(
            f"```python\ndef solve(xs):\n    return {self._problem.expression}{slip}\n```"
        )


def _last_program(reply: str) -> str | None:
    """The last block that is marked as Python, or else the last with no mark."""
    fences = list(_FENCE.finditer(reply))
    last = {
        re.sub(r"^py(thon3?)?$", "python", start[1].lower()): reply[start.end() + 1 : end.start()]
        for start, end in zip(fences[::2], fences[1::2], strict=False)
    }
    return textwrap.dedent(last.get("python", last.get("", ""))).strip() or None
