"""Math with a Python interpreter."""

import inspect
from typing import Any

import numpy as np
from pydantic import validate_call

from agentrl import Action, InputError, Toolbox, ToolCall, register

from ..sandbox import SandboxOptions, python_tool
from .env import Math


@register("math-python")
class MathWithPython(Math):
    """Solve a math problem, with Python in a sandbox as a tool."""

    @validate_call
    def __init__(self, *, sandbox: SandboxOptions | None = None, **options: Any) -> None:
        if "use_calculator" in options:
            raise InputError("use_calculator is for `math`: here Python takes its place.")
        super().__init__(**options)
        self._sandbox = (sandbox or SandboxOptions()).make()
        self._toolbox = Toolbox([python_tool(self._sandbox)])

    async def close(self) -> None:  # type: ignore[override]
        await self._sandbox.close()

    def demonstrate(self, skill: float, rng: np.random.Generator) -> Action:
        action = super().demonstrate(skill, rng)
        if not action.tool_calls:
            return action
        code = f"print({action.tool_calls[0].arguments['expression']})"
        return Action("", [ToolCall("", "python", {"code": code})])


def _with_inherited_options() -> inspect.Signature:
    """So that `agentrl envs` lists them, and a misspelled one gets a suggestion."""
    own, inherited = (inspect.signature(each.__init__) for each in (MathWithPython, Math))
    kept = [each for each in inherited.parameters.values() if each.name != "use_calculator"]
    return own.replace(parameters=[*kept, own.parameters["sandbox"]])


vars(MathWithPython.__init__)["__signature__"] = _with_inherited_options()
