"""Math as an environment: one answer, a calculator, or another try."""

from random import Random
from typing import Any, Literal

import numpy as np
from pydantic import FiniteFloat, PositiveInt, validate_call

from agentrl import Action, Env, Prompt, Toolbox, ToolCall, WorkerError, register

from .answers import marked_answer
from .calculator import calculator
from .grading import grade_async
from .numerals import is_worked_out, plain_number
from .problems import Problem, generate
from .questions import right_answers, whole_question
from .rewards import Rewards

_PROMPT = "{{ problem }}\nPut your final answer in \\boxed{}."


@register("math")
class Math(Env):
    """Solve a problem from a task file, or generated arithmetic."""

    task_files = "both"

    @validate_call
    def __init__(
        self,
        *,
        level: Literal[1, 2, 3, 4] = 1,
        tries: PositiveInt = 1,
        use_calculator: bool = False,
        choices_from: Literal[0, 1] | None = None,
        prompt: str = _PROMPT,
        reward_function: str | list[str] | None = None,
        reward_weights: list[FiniteFloat] | None = None,
        reward_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._level, self._tries, self._choices_from = level, tries, choices_from
        self._toolbox = Toolbox([calculator] if use_calculator else [])
        self._prompt = Prompt(prompt, ["problem"])
        self._rewards = Rewards.of(reward_function, reward_weights, reward_kwargs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        task, split = (options or {}).get("task"), (options or {}).get("split", "train")
        self._problem: Problem | None = None
        if task is None:
            self._problem = generate(self._level, Random(self.np_random.bytes(8)), split)
            task = {"prompt": self._problem.question, "answer": self._problem.answer}
        if not task.get("prompt") or ("answer" not in task and self._needs_verdict):
            raise ValueError(f"a task needs a `prompt` and an `answer`; this has {', '.join(task)}")
        self._task = task
        try:
            self._golds = right_answers(task, self._choices_from)
        except ValueError:
            if self._needs_verdict:
                raise
            self._golds = []
        self._tried, self._calculated = 0, False
        if isinstance(opening := whole_question(task), str):  # messages bring their instructions
            opening = self._prompt.render(problem=opening)
        gold = {"gold_reply": f"\\boxed{{{self._golds[0]}}}"} if self._golds else {}
        return opening, {"tools": self._toolbox.schemas, **gold}

    @property
    def _needs_verdict(self) -> bool:
        """Otherwise a reward function decides, and its gold need not be math."""
        return self._rewards is None or self._tries > 1

    async def step(  # type: ignore[override]
        self, action: str
    ) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = action if isinstance(action, Action) else Action(action)
        if action.tool_calls:
            self._calculated = True
            return await self._toolbox.run(action.tool_calls), 0.0, False, False, {"success": False}
        self._tried += 1
        right = await self._is_right(action)
        if not right and self._tried < self._tries:
            return "That is not right. Try again.", 0.0, False, False, {"success": False}
        reward, info = float(bool(right)), dict[str, Any](rewards={})
        if self._rewards is not None:
            reward, info = await self._rewards.pay(action, self._task, self._golds)
        verdict = "Done." if right is None else "Right." if right else "Wrong."
        return verdict, reward, True, False, {"success": right, **info}

    async def _is_right(self, reply: Action) -> bool | None:
        """None for a gold that only the reward function can read."""
        if not self._golds:
            return None
        try:
            return self._commits_to_an_answer(reply) and any(
                [await grade_async(reply, gold) for gold in self._golds]
            )
        except (TimeoutError, WorkerError):
            if self._needs_verdict:
                raise
            return None

    def _commits_to_an_answer(self, reply: Action) -> bool:
        """Or a reply that only repeats "14 + 30" would be paid, since that does equal 44."""
        if reply.cut_off or (answer := marked_answer(reply)) is None:
            return False
        if all(plain_number(gold) is None for gold in self._golds):
            return True
        # A generated problem's answer is whole, so there a fraction only repeats the question.
        return is_worked_out(answer, allow_fraction=self._problem is None)

    def demonstrate(self, skill: float, rng: np.random.Generator) -> Action:
        """Uses the calculator if there is one, then answers rightly with probability `skill`."""
        if self._problem is None:
            raise NotImplementedError("the teacher knows generated problems only: use sft.chats")
        if self._toolbox.schemas and not self._calculated:
            return Action(
                "", [ToolCall("", "calculator", {"expression": self._problem.expression})]
            )
        slip = 0 if rng.random() < skill else int(rng.choice([-10, -2, -1, 1, 2, 10]))
        return Action(f"\\boxed{{{self._problem.answer + slip}}}")
